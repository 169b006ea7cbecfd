"""What a run may be asked for, through any door. The command line reads it before Django is set up."""

MAX_STEPS = 200
MAX_CANDIDATES = 4
MAX_REGIONS = 8
MAX_HINT = 4000
