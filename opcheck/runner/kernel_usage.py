"""How an op's Pallas kernels are run, for its report."""

from opcheck.execution.op_instance import OpInstance
from opcheck.ir import native
from opcheck.runner.cost import list_graphs


def describe_kernels(instance: OpInstance) -> dict[str, str]:
    with instance.placement.target_context.activate():
        return {name: text for graph in list_graphs(instance) for name, text in native.describe_kernels(graph).items()}
