"""`python -m deploy.grafana` rewrites the files in dashboards/."""

from pathlib import Path

from deploy.grafana.boards import BOARDS
from deploy.grafana.render import render

for board in BOARDS:
    path = Path(__file__).parent / "dashboards" / f"picker-{board.name}.json"
    path.write_text(render(board))
    print(f"wrote {path}")
