"""Starts two Ray nodes, and runs the tests named on stdin. Only conftest.py may start this."""

import functools
import importlib.util
import json
import logging
import os
import sys
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
assert (Path.home() / "ray_bootstrap_config.yaml").exists()


class TwoNodes:
    """`w1` is the head, and `w2` is also tagged `gpu`."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.w1 = cluster.add_node(labels={"worker": "w1"}, include_dashboard=False).node_id
        self.address = cluster.address
        self.add_w2()

    def add_w2(self):
        self._second = self._cluster.add_node(labels={"worker": "w2", "gpu": "true"})
        self.w2 = self._second.node_id

    def kill_w2(self):
        self._cluster.remove_node(self._second, allow_graceful=False)

    @contextmanager
    def with_w3(self, gpus):
        """A third node. Ray hands out its GPUs, though JAX finds none."""
        node = self._cluster.add_node(labels={"worker": "w3"}, num_gpus=gpus)
        try:
            yield
        finally:
            self._cluster.remove_node(node, allow_graceful=False)


@functools.cache
def load(file):
    """Under a name that no worker can import."""
    spec = importlib.util.spec_from_file_location(f"driver_{Path(file).stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def serve(nodes, answers):
    for line in sys.stdin:
        file, name, arguments = json.loads(line)
        if "tmp_path" in arguments:
            arguments["tmp_path"] = Path(arguments["tmp_path"])
        failure = None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="jaxplan|driver_")
                getattr(load(file), name)(cluster=nodes, **arguments)
        except BaseException:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        nodes = TwoNodes(cluster)
        ray.init(nodes.address, logging_level=logging.ERROR)
        serve(nodes, answers)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
