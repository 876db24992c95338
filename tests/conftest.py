import os

import pytest

# Several test processes share the cores, and a developer's own settings must not reach the product.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GRPC_ENABLE_FORK_SUPPORT="0")
os.environ["PATH"] += ":/usr/sbin:/sbin"  # where daemons live, and an ordinary user does not look
for name in ("HPCPOWER_CONFIG", "HPCPOWER_STATE_DIR"):
    os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share their services, so they stay in one process, and so do all that use the host's cgroups."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem + "-" + item.path.parent.name))
