"""Shows reports and graphs, as text and as HTML that needs no script, font or network."""
