"""As with_covey, but each tool counts as an effect, so its intent is synced to disk first."""

from functools import partial

from common import main
from with_covey import contender

main(partial(contender, read_only=False))
