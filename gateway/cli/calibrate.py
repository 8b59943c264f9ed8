"""Compare a model's readouts on labelled examples, and fit temperatures for `serve` to load."""

import argparse
import asyncio
import shlex
import sys
from collections import Counter
from contextlib import aclosing, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm.asyncio import tqdm

from gateway.cli.files import STANDARD_STREAM, Rows, blaming, is_stream, reading, writing
from gateway.cli.settings import add_model_flags, loaded, read_settings
from gateway.decisions.calibration import Outcome
from gateway.decisions.trials import Labelled, Outcomes, Trial, hold_out
from gateway.tasks import in_order
from schemas.calibration import Calibration, Fit
from schemas.config import DEFAULT_MODELS
from schemas.decisions import DecisionOptions, ReadoutName
from schemas.errors import SetupError

if TYPE_CHECKING:
    from gateway.decisions.decider import Decider

_AT_ONCE = 16
_DIAGRAM_FORMATS = ("png", "svg", "pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODELS[0], help="a hub id or a folder (default: %(default)s)")
    add("--input-jsonl", default=STANDARD_STREAM, metavar="FILE", help="default: standard input")
    add("--output", default="calibration.json", metavar="FILE", help="or - (default: %(default)s)")
    add(
        "--diagram", metavar="FILE", help="a .png, .svg or .pdf (default: a .png beside the output)"
    )
    add("--held-out", type=_share, default=0.5, metavar="SHARE", help="kept from the fit (0.5)")
    add("--readout", help="try only this one (default: all that the model has)")
    add_model_flags(parser)


def _share(text: str) -> float:
    if not 0 < (share := float(text)) < 1:
        raise argparse.ArgumentTypeError("must lie between 0 and 1")
    return share


def run(options: argparse.Namespace) -> None:
    from gateway.decisions.diagram import draw

    settings = read_settings(vars(options) | {"models": [options.model]})
    settings = settings.model_copy(update={"calibration": []})
    is_file = not is_stream(options.output)
    diagram = options.diagram or (options.output.removesuffix(".json") + ".png" if is_file else "")
    image_format = Path(diagram).suffix[1:].lower()
    if diagram and image_format not in _DIAGRAM_FORMATS:
        raise SetupError(f"--diagram: {diagram} must end in .png, .svg or .pdf")
    with (
        reading(options.input_jsonl, Labelled.read) as rows,
        writing(options.output) as output,
        writing(diagram) if diagram else nullcontext() as picture,
    ):
        _refuse_mixed_thinking(rows)
        held = hold_out([example.state for _, example in rows], options.held_out)
        with loaded(settings) as registry:
            _, decider = registry.pick_decider(DecisionOptions())
            names = list(decider.readouts) if settings.readout == "auto" else [settings.readout]
            trials = asyncio.run(_try_each(decider, names, rows, held))
        best = min(trials, key=lambda trial: trial.fitted_loss)
        _, example = next(iter(rows))
        fit = Fit(
            after_thinking=decider.thinks(example.inquiry, best.readout),
            readouts={trial.readout: trial.temperatures for trial in trials},
        )
        calibration = Calibration(
            format_version=1,
            model=options.model,
            fingerprint=decider.fingerprint,
            readout=best.readout,
            temperatures=fit,
        )
        output.write(calibration.model_dump_json(indent=2).encode() + b"\n")
        if picture:
            title = f"{options.model}\n{best.readout}, on {len(best.held_out)} held-out answers"
            draw(picture, image_format, title, *best.before_and_after())
    with redirect_stdout(sys.stdout if is_file else sys.stderr):
        _print_table(trials)
        print(f"\nThe best fit is {best.readout}.")
        if diagram:
            print(f"Its reliability diagram is {diagram}.")
        arguments = [options.model, "--calibration", options.output if is_file else "FILE"]
        print("Use it with: logitgate serve", shlex.join(arguments))


def _refuse_mixed_thinking(rows: Rows[Labelled]) -> None:
    first_places: dict[bool, str] = {}
    for place, example in rows:
        first_places.setdefault(example.inquiry.budget != 0, place)
        if len(first_places) > 1:
            raise SetupError(
                f"{place}: `reasoning_budget` must be set on every example or on none, since one "
                f"temperature can't fit both kinds. {first_places[False]} has none."
            )


async def _try_each(
    decider: Decider, names: list[ReadoutName], rows: Rows[Labelled], held: list[bool]
) -> list[Trial]:
    """Readouts are compared on the same examples, so one that refuses any is left out whole."""
    trials: list[Trial] = []
    for name in names:
        try:
            trials.append(await _try(decider, name, rows, held))
        except SetupError as error:
            if not trials and name == names[-1]:
                raise
            print(f"Leaving out {name}: {error}", file=sys.stderr)
    return trials


async def _try(
    decider: Decider, name: ReadoutName, rows: Rows[Labelled], held: list[bool]
) -> Trial:
    async def read(place: str, example: Labelled) -> Outcomes:
        with blaming(place):
            readings, _ = await decider.read(example.inquiry, name)
        results = zip(example.inquiry.questions, readings, example.labels, strict=True)
        return [(asked.kind, Outcome(each.logits, label)) for asked, each, label in results]

    async with aclosing(in_order((read(*row) for row in rows), _AT_ONCE)) as results:
        with tqdm(results, name, rows.count, unit="example") as progress:
            examples = [each async for each in progress]
    sides = list(zip(examples, held, strict=True))
    fitted_on = [pair for own, is_held in sides if not is_held for pair in own]
    held_out = [pair for own, is_held in sides if is_held for pair in own]
    return Trial(name, fitted_on, held_out)


def _print_table(trials: list[Trial]) -> None:
    print(f"{'':20}{'held out':>9}{'':23}{'calibration error':>19}{'log loss':>17}")
    print(f"{'readout':12}{'type':8}{'answers':>9}{'accuracy':>10}{'temperature':>13}", end="")
    print(f"{'before':>11}{'after':>8}{'before':>10}{'after':>7}")
    for trial in trials:
        for kind, count in sorted(Counter(kind for kind, _ in trial.held_out).items()):
            before, after = trial.before_and_after(kind)
            temperature = trial.temperatures.get(kind, "too few")
            print(
                f"{trial.readout:12}{kind:8}{count:9}{after.accuracy:10.1%}{temperature:>13}"
                f"{before.calibration_error:11.3f}{after.calibration_error:8.3f}"
                f"{before.log_loss:10.3f}{after.log_loss:7.3f}"
            )
