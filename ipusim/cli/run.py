"""`ipusim run`."""

from typing import Annotated

import typer

from ipusim.cli.options import BackendOptions, Gradients, ModelOptions, result_option
from ipusim.cli.show_options import ShowOptions
from ipusim.cli.streams import say
from ipusim.errors import DoesNotFitError, Error
from ipusim.files import check_apart, check_writable

_RTOL_HELP = "For --check: the error allowed, as a share of each value."
_ATOL_HELP = "For --check: the error allowed on top of that."


def run(
    model: ModelOptions,
    backend: BackendOptions,
    showing: ShowOptions,
    grad: Gradients = None,
    outputs: Annotated[str | None, result_option(metavar="F.npz", help="Save the outputs.")] = None,
    check: Annotated[bool, result_option("--check", help="Compare the outputs with onnxruntime's.")] = False,
    rtol: Annotated[float | None, result_option(metavar="X", help=_RTOL_HELP, show_default="by precision")] = None,
    atol: Annotated[float | None, result_option(metavar="X", help=_ATOL_HELP, show_default="by precision")] = None,
) -> None:
    """Compute a model's outputs on simulated tiles, and print cycles and memory.

    With no inputs given, it runs on seeded random ones.
    """
    from ipusim.cli.check import Tolerance, check_outputs
    from ipusim.cli.opening import check_fit, given_inputs, open_session
    from ipusim.cli.showing import show
    from ipusim.frontend.tensor_files import write_arrays

    tolerance = Tolerance(model.precision, rtol, atol)
    if not check and (rtol, atol) != (None, None):
        raise Error("--rtol and --atol are the tolerances of --check; pass that too")
    if outputs is not None:
        check_writable(outputs)
    check_apart({"--outputs": outputs, **showing.files()}, model.files())
    given = given_inputs(model)
    try:
        with open_session(model, grad, backend) as (session, progress):
            if given is None and not backend.allow_oom:
                check_fit(session)
            inputs = session.random_inputs() if given is None else given
            if inputs and given is None:
                say(f"No inputs were given, so they are random (seed {model.seed}).")
            if backend.backend == "ray":
                session.estimate(inputs)  # Compiled first, so that the next wait is Ray's alone.
                progress("Starting Ray", 0, 0)
            results = session.run(inputs)
            session.close()  # The tiles' memory is free before onnxruntime needs its own.
            if outputs is not None:
                write_arrays(outputs, results)
            verdict = None
            if check:
                progress("Checking with onnxruntime", 0, 0)
                verdict = check_outputs(session.onnx_model, inputs, results, tolerance)
    except DoesNotFitError:
        show(session.profile, showing)
        raise
    show(session.profile, showing, results)
    if verdict:
        say(verdict.message)
        if verdict.failed:
            raise typer.Exit(1)
