import pytest

import covey


def test_detach_needs_an_engine():
    with pytest.raises(covey.ConfigError, match="Set `engine`"):
        covey.Runtime(detach=True)
