"""Lays a board out as Grafana's classic JSON. The SDK prefers v2, which older Grafanas lack."""

from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    BigValueTextMode,
    DataSourceRef,
    LegendDisplayMode,
    LegendPlacement,
    SortOrder,
    StackingMode,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableRefresh,
    VariableSort,
)

from deploy.grafana.boards import Board, Panel

_Builder = TypeVar("_Builder", stat.Panel, timeseries.Panel)

_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_TAG = "picker"
_GRID_WIDTH = 24


def render(board: Board) -> str:
    links = dashboard.DashboardLink("Picker").type(DashboardLinkType.DASHBOARDS).tags([_TAG])
    builder = (
        dashboard.Dashboard(f"Picker / {board.title}")
        .uid(f"picker-{board.name}")
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(links.include_vars(True).keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_variable("namespace", "Namespace", "picker_pods"))
        .with_variable(_variable("job", "Pool (job)", 'picker_pods{namespace="$namespace"}'))
    )
    panels: list[stat.Panel | timeseries.Panel] = [
        *(_headline(panel).span(_GRID_WIDTH // len(board.headlines)) for panel in board.headlines),
        *(_chart(panel).span(_GRID_WIDTH // 2) for panel in board.charts),
    ]
    for number, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(number))
    return JSONEncoder(sort_keys=True, indent=2).encode(builder.build()) + "\n"


def _variable(label: str, title: str, selector: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(_SOURCE)
        .query(f"label_values({selector}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
    )


def _headline(panel: Panel) -> stat.Panel:
    # Grafana hides the name of a lone value, and a price's inputs are in that name.
    is_named = any("{{" in legend for legend in panel.queries)
    return (
        _filled(stat.Panel(), panel, instant=True)
        .text_mode(BigValueTextMode.VALUE_AND_NAME if is_named else BigValueTextMode.AUTO)
        .height(4)
        .color_mode(BigValueColorMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def _chart(panel: Panel) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI).sort(SortOrder.DESCENDING)
    chart = (
        _filled(timeseries.Panel(), panel, instant=False)
        .height(8)
        .axis_soft_min(0)  # Soft, since a saving can be negative.
        .legend(legend.placement(LegendPlacement.BOTTOM))
        .tooltip(tooltip)
    )
    if panel.stacked:
        chart.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(30)
    return chart


def _filled(builder: _Builder, panel: Panel, *, instant: bool) -> _Builder:
    builder.title(panel.title).description(panel.description).unit(panel.unit).datasource(_SOURCE)
    if panel.when_empty:
        builder.no_value(panel.when_empty)
    for letter, (legend, query) in zip(ascii_uppercase, panel.queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend)
        builder.with_target(target.instant() if instant else target.range())
    return builder
