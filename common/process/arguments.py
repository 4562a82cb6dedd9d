"""Builds the flags of a child's command line."""


def as_flags(**values: object) -> list[str]:
    """`--name` for True, nothing for False or None, and else `--name=value`."""
    flags = []
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            flags.append(flag)
        elif value is not False and value is not None:
            flags.append(f"{flag}={value}")
    return flags
