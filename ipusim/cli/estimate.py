"""`ipusim estimate`."""

from ipusim.cli.options import Gradients, ModelOptions
from ipusim.cli.show_options import ShowOps, ShowOptions
from ipusim.cli.streams import say


def estimate(model: ModelOptions, showing: ShowOptions, grad: Gradients = None, show_ops: ShowOps = False) -> None:
    """Print a run's cycles and memory without computing anything.

    Needs no weights, and inputs only where they decide a shape.
    """
    from ipusim.cli.opening import given_inputs, open_session
    from ipusim.cli.showing import show
    from ipusim.cli.sparing import check_spared
    from ipusim.profiling.fit import why_not

    check_spared(showing.files(), model)
    inputs = given_inputs(model)
    with open_session(model, grad) as (session, _):
        profile = session.estimate(inputs)
        remedies = session.remedies(inputs)
        ops = session.operator_graph(inputs) if show_ops else []
    show(profile, showing, ops=ops)
    if not profile.memory.fits:
        say(f"Note: {why_not(profile, remedies)}")
