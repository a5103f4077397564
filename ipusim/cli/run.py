"""`ipusim run`."""

from typing import Annotated

import typer

from ipusim.cli.options import BackendOptions, Gradients, InferenceOptions, result_option
from ipusim.cli.show_options import Advice, ShowNumerics, ShowOps, ShowOptions
from ipusim.cli.streams import say
from ipusim.errors import DoesNotFitError, Error
from ipusim.support.files import check_writable

_RTOL_HELP = "For --check: the error allowed, as a share of each value."
_ATOL_HELP = "For --check: the error allowed on top of that."
_TENSOR_HELP = "Add a value inside the model to the outputs. Repeatable."


def run(
    model: InferenceOptions,
    backend: BackendOptions,
    showing: ShowOptions,
    grad: Gradients = None,
    show_ops: ShowOps = False,
    outputs: Annotated[str | None, result_option(metavar="F.npz", help="Save the outputs.")] = None,
    tensor: Annotated[list[str] | None, result_option(metavar="NAME", help=_TENSOR_HELP)] = None,
    numerics: ShowNumerics = False,
    advice: Advice = None,
    check: Annotated[bool, result_option("--check", help="Compare the outputs with onnxruntime's.")] = False,
    rtol: Annotated[float | None, result_option(metavar="X", help=_RTOL_HELP, show_default="by precision")] = None,
    atol: Annotated[float | None, result_option(metavar="X", help=_ATOL_HELP, show_default="by precision")] = None,
) -> None:
    """Compute a model's outputs on simulated tiles, and print cycles and memory.

    With no inputs given, it runs on seeded random ones.
    """
    from ipusim.cli.advising import if_wanted
    from ipusim.cli.check import Tolerance, check_outputs
    from ipusim.cli.numerics import show_numerics
    from ipusim.cli.opening import given_inputs, opening
    from ipusim.cli.showing import show
    from ipusim.cli.sparing import check_spared
    from ipusim.frontend.tensor_files import write_arrays
    from ipusim.profiling.fit import why_not
    from ipusim.sessions.session import Session, output_cuts, sure_misfit, with_zero_states

    tolerance = Tolerance(str(model.options["precision"]), rtol, atol)
    if not check and (rtol, atol) != (None, None):
        raise Error("--rtol and --atol are the tolerances of --check; pass that too")
    if outputs is not None:
        check_writable(outputs)
    check_spared({"--outputs": outputs, **showing.files()}, model)
    given, ops, refused = given_inputs(model), [], None
    try:
        with (
            opening(model, backend) as (keywords, progress),
            Session(model.model, gradients=grad or (), tensors=tensor or (), **keywords) as session,
        ):
            # Random inputs for a model that is far too large would not fit the host.
            if not backend.allow_oom and (refused := sure_misfit(session, given)):
                ops = session.operator_graph(given) if show_ops else []
                raise DoesNotFitError
            inputs = session.random_inputs() if given is None else given
            if inputs and given is None:
                say(f"No inputs were given, so they are random (seed {model.options['seed']}).")
            ops = session.operator_graph(inputs) if show_ops else []
            if backend.backend == "ray":
                session.estimate(inputs)  # Compiled first, so that the next wait is Ray's alone.
                progress("Starting Ray", 0, 0)
            results = session.run(inputs)
            session.close()  # The tiles' memory is free before onnxruntime needs its own.
            if outputs is not None:
                write_arrays(outputs, results)
            findings = session.numerics(inputs) if numerics else None
            verdict = None
            if check:
                progress("Checking with onnxruntime", 0, 0)
                verdict = check_outputs(
                    session.onnx_model,
                    with_zero_states(session, inputs),
                    results,
                    tolerance,
                    output_cuts(session, inputs),
                )
    except DoesNotFitError:
        if not refused:
            show(session.profile, showing, ops=ops)
            raise
        profile, remedies = refused
        profile = show(profile, showing, ops=ops, advise=if_wanted(remedies, advice, model.options, fits=False))
        raise DoesNotFitError(why_not(profile, profile.suggestions)) from None
    advise = if_wanted(lambda: session.advice(inputs), advice, model.options, fits=True)
    show(session.profile, showing, results, {"numerics": findings.summary()} if findings else None, ops, advise)
    if findings and not showing.json:
        show_numerics(findings)
    if verdict:
        say(verdict.message)
        if verdict.failed:
            if model.options["quantize"] != "none":
                say("onnxruntime has the weights without --quantize; allow for that with --rtol and --atol.")
            raise typer.Exit(1)
