import os

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_kernel_cache(tmp_path_factory):
    os.environ["TIR_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
