"""Where a job may run, in terms that any scheduler can translate."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Option names without their dashes; a flag has no value.
Options = dict[str, str | None]

PLACEMENT_FIELDS = ("nodelist", "exclude", "partition", "reservation")


@dataclass(frozen=True)
class Placement:
    """The nodes that a job asks for or avoids. The lists are host lists, such as `gpu[01-04]`."""

    nodelist: str | None = None
    exclude: str | None = None
    partition: str | None = None
    reservation: str | None = None
    # Any other options from --slurm-arg or a similar flag. The scheduler gets them unchanged.
    options: Options = field(default_factory=dict)

    @classmethod
    def of(cls, options: Mapping[str, str | None]) -> "Placement":
        """Read the flat form, which flags and stored records use."""
        named = {
            name: value for name, value in options.items() if name in PLACEMENT_FIELDS and value
        }
        return cls(**named, options={k: v for k, v in options.items() if k not in named})

    def as_options(self) -> Options:
        """Return the flat form, in which the names are sbatch's."""
        named = {name: value for name in PLACEMENT_FIELDS if (value := getattr(self, name))}
        return named | self.options

    def __or__(self, other: "Placement") -> "Placement":
        """Merge two placements. Where both set something, `other` wins."""
        return Placement.of(self.as_options() | other.as_options())

    def __bool__(self) -> bool:
        return bool(self.as_options())
