"""`ipusim estimate`."""

from ipusim.cli.options import Gradients, InferenceOptions
from ipusim.cli.show_options import Advice, ShowOps, ShowOptions
from ipusim.cli.streams import say


def estimate(
    model: InferenceOptions,
    showing: ShowOptions,
    grad: Gradients = None,
    show_ops: ShowOps = False,
    advice: Advice = None,
) -> None:
    """Print a run's cycles and memory without computing anything.

    Needs no weights, and inputs only where they decide a shape.
    """
    from ipusim.cli.advising import if_wanted
    from ipusim.cli.opening import given_inputs, open_session
    from ipusim.cli.showing import show
    from ipusim.cli.sparing import check_spared
    from ipusim.profiling.fit import why_not

    check_spared(showing.files(), model)
    inputs = given_inputs(model)
    with open_session(model, grad) as (session, _):
        profile = session.estimate(inputs)
        ops = session.operator_graph(inputs) if show_ops else []
    advise = if_wanted(lambda: session.advice(inputs), advice, model.options, fits=profile.memory.fits)
    profile = show(profile, showing, ops=ops, advise=advise)
    if not profile.memory.fits:
        say(f"Note: {why_not(profile, profile.suggestions)}")
