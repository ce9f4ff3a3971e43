"""A turn's steps as lines of text."""

from collections.abc import Iterator

from ..tasks import StepRecord, Steps
from .screen import harmless, one_line

_HEADING = f"{'START':>8} {'TOOK':>8}  STEP"
_INDENT = " " * 26


def step_lines(steps: Steps) -> Iterator[str]:
    """Takes a `TurnRecord`'s `steps`. The lines are safe to print."""
    yield _HEADING if steps.kept else "No steps are stored."
    number = 0
    for step in steps.kept:
        if left_out := step.number - number - 1:
            yield f"{_INDENT}… {left_out:,} steps are left out"
        number = step.number
        yield f"{step.start:7.3f}s {step.seconds:7.3f}s  {step.kind:7}{_title(step)}"
        for mark, text in (("←", step.input), ("→", step.output)):
            if text:
                yield f"{_INDENT}{mark} {one_line(text, 300)}"
    yield from harmless(steps.traceback).splitlines()


def _title(step: StepRecord) -> str:
    facts = [one_line(f"{step.within}/{step.name}" if step.within else step.name, 500)]
    if step.input_tokens or step.output_tokens:
        facts.append(f"{step.input_tokens:,} tokens in, {step.output_tokens:,} out")
    if step.state != "done":
        facts.append(step.state.upper())
    return "  ".join(facts)
