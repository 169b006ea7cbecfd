"""`kernelhub trajectories`: what writers were asked, what they answered and how it fared."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from kernelhub.commands import shared


def trajectories(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The JSON Lines file to write.")],
    team: Annotated[str | None, typer.Option(help="Include the tasks that only this team may see.")] = None,
) -> None:
    """Export every finished step, with its prompt, reply, kernel and verdict."""
    from kernelhub import hub

    with hub.opened():
        from apps.accounts.models import Team
        from apps.optimizer.trajectories import moves

        owners = next((item for item in Team.objects.all() if item.name == team), None)
        if team is not None and not owners:
            shared.fail(f"there is no team named {team!r}.")
        try:
            with file.open("wb") as lines:
                lines.writelines(msgspec.json.encode(move) + b"\n" for move in moves(owners))
        except OSError as error:
            shared.fail(f"cannot write {file}: {error.strerror}")
    typer.echo(f"Wrote {file}")
