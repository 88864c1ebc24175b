"""The names in a saved file. They are part of the format, and do not follow renames in the code.

The variables of a model keep their public PyMC names, such as `latent` and `noise_sd`.
"""

FORMAT_VERSION = 2

# Attributes of the root.
FORMAT = "bayesmanifold_format"
RELEASE = "bayesmanifold_version"
ESTIMATOR = "estimator"
SETTINGS = "settings"
CHECKSUMS = "checksums"  # since format 2
#: The value in the settings for a function, since a file holds no code.
CALLABLE = "<callable>"

# Groups.
POSTERIOR = "posterior"
SAMPLE_STATS = "sample_stats"
HISTORY = "history"
OBSERVED_DATA = "observed_data"
CONSTANT_DATA = "constant_data"
HELD_OUT = "held_out"
#: The groups that `load` reads.
FIT_GROUPS = (POSTERIOR, SAMPLE_STATS, HISTORY, OBSERVED_DATA, CONSTANT_DATA, HELD_OUT)

# Attributes of the posterior.
INFERENCE = "inference"
LOG_LIKELIHOOD = "log_likelihood"
CONVERGED = "optimiser_converged"
ITERATION_COUNT = "n_iter"
SAMPLING_TIME = "sampling_time"

# The observed data, and the attributes of VALUES.
VALUES = "X"
CLASS_SIGNS = "Y"
SAMPLE_WEIGHT = "weight"
IMAGE_SHAPE = "image_shape"
HAS_ROW_LABELS = "has_row_labels"  # since format 2
LEVEL_NAMES = "{dim}_level_names"  # since format 2

# The constant data.
TIMES = "time"
SEQUENCE_CODES = "in_sequence"
SEQUENCE_LABELS = "name"
TIME_KIND = "time_kind"
VIEW_COLUMNS = "column_{index}"
VIEW_CONTAINER_TYPE = "container"
FIRST_MINIBATCH = "first_batch"
INDUCING_CLUSTERS = "group"
FEATURE_CENTER = "feature_center"  # with standardize=True
FEATURE_SCALE = "feature_scale"

# The held-out rows of a label model.
HELD_OUT_ROWS = "rows"
HELD_OUT_MEANS = "means"
CALIBRATION_WEIGHTS = "weights"
EXTRA_VARIANCE = "extra_variance"

# Dimensions.
ROW = "row"
DISTINCT_ROW = "distinct_row"  # since format 2
FEATURE = "feature"
CLASS = "class"
VIEW = "view"
VIEW_FEATURE = "feature_{index}"
SEQUENCE = "sequence"
ITERATION = "round"
INDUCING_POINT = "inducing_point"
MINIBATCH_ROW = "batch_row"
HELD_OUT_ROW = "held_row"
CALIBRATION_TERM = "term"

#: The attribute of a variable of dates, which are stored as integers; since format 2.
PANDAS_DTYPE = "pandas_dtype"
