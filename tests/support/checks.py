from covey.runtime.checks.project import inspecting


async def check_project(folder, *, strict=False):
    """The mistakes that `covey check` reports."""
    async with inspecting(folder) as inspection:
        return inspection.findings(strict=strict)
