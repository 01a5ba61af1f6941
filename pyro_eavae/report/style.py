"""How figures look: as the user's matplotlib `rcParams` say, and as below where those are matplotlib's defaults."""

import io
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# Okabe and Ito's (2008) colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
DEFAULTS: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "figure.figsize": (4.8, 3.6),
    "legend.frameon": False,
    "legend.fontsize": "small",
    "savefig.dpi": 200,
    # Text stays text, which an editor can change and a publisher accepts.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    # A dollar sign in the name of a run or a column does not start a formula.
    "text.parse_math": False,
}


def styled() -> AbstractContextManager[None]:
    is_unset = {name: matplotlib.rcParams[name] == matplotlib.rcParamsDefault[name] for name in DEFAULTS}
    return matplotlib.rc_context({name: value for name, value in DEFAULTS.items() if is_unset[name]})


class ReportFigure(Figure):
    """A figure whose text stays text, whoever saves it. Matplotlib reads those settings only when it saves."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """Without this, a notebook shows a figure only once pyplot has made one."""
        content = io.BytesIO()
        self.savefig(content, format="png", dpi=self.dpi)
        return content.getvalue()
