"""A spec with each correct op, and a copy of it for each injected fault."""

import fault_injection

correct = dict(fault_injection.CORRECT_OPS)
faulty = {
    f"{op_name}_{fault_name}": fault_injection.inject_fault(op, fault)
    for op_name, op in correct.items()
    for fault_name, fault in fault_injection.FAULTS.items()
}
