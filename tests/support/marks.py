import pytest

THOROUGH = [pytest.mark.slow, pytest.mark.thorough]
