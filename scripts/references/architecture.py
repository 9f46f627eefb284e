"""The diagram and the table of docs/architecture.md, from the core's own tables."""

from collections import defaultdict

from opwatch.drivers.patches import PATCHES
from opwatch.steps.machine import TRANSITIONS, WORK, State
from references.markdown import table


def states() -> str:
    """A diagram of the step machine, without the events that leave its state as it is."""
    arrows = defaultdict(list)
    for (state, event), transition in TRANSITIONS.items():
        if transition.state is not state:
            arrows[state, transition.state].append(event.value)
    lines = [f"{state.name}: {state.value}" for state in State]
    for (state, then), events in arrows.items():
        any_work = events == [each.value for each in WORK]
        lines.append(
            f"{state.name} --> {then.name}: {'any work' if any_work else ', '.join(events)}"
        )
    return "\n    ".join(["```mermaid\nstateDiagram-v2", *lines]) + "\n```"


def patches() -> str:
    rows = ([f"`{p.target}`", p.when[0].upper() + p.when[1:], p.purpose] for p in PATCHES)
    return table(["What", "When", "Why"], rows)
