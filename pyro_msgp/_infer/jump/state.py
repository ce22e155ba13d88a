"""What a chain over one function's bases holds, as records that Python builds and native code changes."""

from ..._native.program import Program
from ..._native.records import Floats, Ints, Matrix, Record
from ..._native.vectors import Progress, Random


class Slot(Record):
    """Room for one basis function."""

    index: int
    own: Floats
    """Its numbers; see ``Space``."""
    log_prior: float
    reach: Floats
    """Its width along each input, in the units of ``own``."""
    low: float
    high: float
    """The values of the first input between which it is not negligible."""
    start: int
    end: int
    """The rows between those."""
    height: float
    """One over its norm."""
    column: Floats
    """Its values at unit norm, from ``start`` to ``end``."""
    mean: float
    """What is subtracted from those, if the function is to have mean zero."""
    overlaps: Floats
    """Its correlation with each other function, by their ``index``."""


class Factor(Record):
    """An upper triangular U, where UᵀU is a matrix over the positions of the list."""

    upper: Matrix
    inverses: Floats
    """Of its diagonal."""


class Output(Record):
    """One set of weights, with a Gaussian in its values v at the rows: log q(v) = hᵀv − ½ vᵀWv.

    With Gaussian noise, q is the likelihood, but for the factor 1/noise. Otherwise it stands in for it.
    """

    precisions: Floats
    """The diagonal of W."""
    shifts: Floats
    """h"""
    total_precision: float
    total_shift: float
    fixed: Matrix
    """Columns that are always there, such as an intercept's. Their weights have normal priors:"""
    fixed_precisions: Floats
    fixed_shifts: Floats
    products: Matrix
    """ΦWΦᵀ, by the slots' indices."""
    with_shifts: Floats
    """Φh, likewise."""
    with_precisions: Floats
    """ΦW1, likewise."""
    factor: Factor
    """Of the weights' posterior precision."""
    pull: Floats
    """U times their posterior mean."""
    white: Floats
    """U times the weights, less the pull."""
    proposed: Floats
    """Other values of ``white``."""
    trial: Floats
    """The weights that are on trial, by position."""
    weights: Floats
    """The chain's own, by the slots' indices."""
    factored: Floats
    """The fixed precisions and then the trust, at which the fixed columns were last factored."""
    # For a stand-in:
    places: Ints
    """Of each row's value in the point of the model's program."""
    fixed_places: Ints
    """Of the model's numbers that the fixed weights move, or −1."""
    fixed_origins: Floats
    """Those numbers where the weights are zero."""


class Direction(Record):
    """A ``Shift`` of the ``Space``, with the length of its steps."""

    step: float
    reshapes: bool
    reweighs: bool
    shared: Floats
    own: Floats


class Noise(Record):
    """Gaussian noise. Each row's variance is ``variance``, plus what is known of it."""

    variance: float
    targets: Floats
    weights: Floats
    known: Floats
    mass: float
    squares: float
    log_shares: float


class Trace(Record):
    """A row for each draw."""

    statistics: Matrix
    shared: Matrix
    fixed: Matrix
    own: Matrix
    weights: Matrix


class Chain(Record):
    # The data, sorted by the first input:
    n_rows: int
    n_inputs: int
    inputs: Matrix
    averaging: Floats
    """Each row's share in the mean that is subtracted, if the function ``is_centered``."""
    is_centered: bool
    noise: Noise
    inverse_temperature: float
    """The power of the likelihood."""

    # The compiled methods of the ``Space``, and what it says of itself:
    describe_shared: Program
    describe_own: Program
    column: Program
    overlaps: Program
    chunk: int
    batch: int
    n_shared: int
    n_own: int
    log_prior_m: Floats
    most: int
    widening: Floats
    directions: list[Direction]
    n_directions: int
    is_positive: bool

    # The rest of the model, if ``outputs`` only stand in for it:
    has_stand_in: bool
    model: Program
    n_own_fixed: int
    """So many fixed weights have the space's prior, and columns that are part of the function. The others move
    numbers of the model."""
    excess: float
    """Its log density less the stand-in's, at the chain's weights."""

    # The state:
    shared: Floats
    variance: float
    slots: list[Slot]
    order: Ints
    """The list, as indices of slots: ``n_fixed`` for the fixed columns, the functions up to ``count``, the
    free."""
    n_fixed: int
    count: int
    prior: Factor
    """Of the functions' correlations."""
    outputs: list[Output]
    n_outputs: int

    random: Random
    progress: Progress
    until: int
    visits: int
    adapts: bool
    trace: Trace
    # Room to work in:
    by_row: Floats
    by_position: Floats
    before: Floats
    lapack: Ints
    """The arguments that Fortran takes by reference: "L", ``n_fixed``, and the length of a factor's row."""
