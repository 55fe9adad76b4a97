"""What a pass did."""

from dataclasses import dataclass, field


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

    def __add__(self, other: "Report") -> "Report":
        return Report(self.name, self.matches + other.matches, self.misses + other.misses, self.seconds + other.seconds)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {len(self.matches)} matched, {len(self.misses)} missed"]
        return "\n".join(lines + [f"  {site.module or site.node}: {site.reason}" for site in self.misses])
