"""What a pass did."""

from dataclasses import dataclass, field

from autodeploy.transforms.repeats import fold_paths, group_alike
from autodeploy.transforms.snapshot import Snapshot


@dataclass(frozen=True)
class Site:
    """One place where a pass applied, or nearly did."""

    module: str
    """The path of the module that the code came from."""
    node: str
    """The name of the new node after a match; of the candidate's last node after a miss."""
    reason: str = ""
    """Why a miss did not match."""
    before: tuple[str, ...] = ()
    """The nodes that were replaced or rejected, one line of code each."""
    after: tuple[str, ...] = ()
    """The nodes that took their place."""


@dataclass
class Report:
    name: str = ""
    matches: list[Site] = field(default_factory=list)
    misses: list[Site] = field(default_factory=list)
    seconds: float = 0.0
    before: Snapshot = field(default_factory=dict)
    """The normalised graph as the pass found it. The driver fills this in, and `after`."""
    after: Snapshot = field(default_factory=dict)

    def __add__(self, other: "Report") -> "Report":
        sites = (self.matches + other.matches, self.misses + other.misses)
        return Report(self.name, *sites, self.seconds + other.seconds, self.before, other.after)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {len(self.matches)} matched, {len(self.misses)} missed"]
        for sites in group_alike(self.misses, lambda site: (site.module, site.reason)):
            lines.append(f"  {fold_paths(site.module for site in sites) or sites[0].node}: {sites[0].reason}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return Reports([self])._repr_html_()


class Reports(list[Report]):
    """Those of passes that ran one after another. A notebook shows them as one table."""

    def _repr_html_(self) -> str:
        from autodeploy.transforms.display.summary import summary  # which imports this module

        return summary(self)._repr_html_()
