"""`ipusim estimate`."""

from ipusim.cli.options import Gradients, InferenceOptions
from ipusim.cli.show_options import Advice, ShowOps, ShowOptions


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
    from ipusim.cli.advising import if_wanted, report_misfit
    from ipusim.cli.opening import given_inputs, open_session
    from ipusim.cli.showing import show
    from ipusim.cli.sparing import check_spared

    check_spared(showing.files(), model)
    inputs = given_inputs(model)
    with open_session(model, grad) as (session, _):
        profile = session.estimate(inputs)
        ops = session.operator_graph(inputs) if show_ops else []
    advise = if_wanted(lambda: session.advice(inputs), advice, model.options, fits=profile.memory.fits)
    profile = show(profile, showing, ops=ops, advise=advise)
    if not profile.memory.fits:
        report_misfit(profile, profile.suggestions, is_estimate=True)
