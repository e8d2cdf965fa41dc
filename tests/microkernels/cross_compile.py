"""On x86, lower every microkernel as for Arm, and compile it with LLVM's AArch64 back end. The code does not run."""

import importlib
import pkgutil
import re

from llvmlite import binding, ir
from numba import njit, types

from fastconv.runtime import cpu

cpu.REGISTER_COUNT = 32  # before any module that reads it is imported
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
TRIPLE = "aarch64-unknown-linux-gnu"
TARGET_MACHINE = binding.Target.from_triple(TRIPLE).create_target_machine(cpu="neoverse-n1", opt=2)


def compile_to_assembly(llvm_ir):
    module = binding.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", llvm_ir))
    module.triple = TRIPLE
    module.data_layout = str(TARGET_MACHINE.target_data)
    return TARGET_MACHINE.emit_assembly(module)


def list_microkernels():
    """Every module-level microkernel, and variants from the factories. The GEMM is last."""
    from fastconv import microkernels
    from fastconv.microkernels import (
        activations,
        elementwise,
        gemm,
        losses,
        optimizers,
        pooling,
        resampling,
        samples,
        winograd,
    )

    kernels = []
    for module in pkgutil.iter_modules(microkernels.__path__):
        members = vars(importlib.import_module(f"fastconv.microkernels.{module.name}")).values()
        kernels += [member for member in members if hasattr(member, "access_ranges")]
    return [
        *dict.fromkeys(kernels),
        activations.make_activation(activations.TANH),
        activations.make_activation(activations.SIGMOID),
        activations.make_activation_backward(activations.GELU),
        resampling.make_channel_gather(True),
        elementwise.make_affine(2),
        pooling.make_pool(pooling.MAX_WITH_INDICES, True),
        pooling.make_pool_backward(True, True),
        samples.make_gather("uint8"),
        optimizers.make_update(optimizers.ADAM),
        losses.make_loss(losses.CROSS_ENTROPY),
        gemm.make_dot_product(4, 5),
        winograd.make_forward_transform("input", 3),
        winograd.make_inverse_transform("output", 3),
        gemm.make_gemm(6, 4),
    ]


def compile_arm_intrinsics():
    """The assembly of the runtime's Arm-specific intrinsics, which Numba cannot compile on x86."""
    from fastconv.runtime import intrinsics

    cpu.IS_X86 = False
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "runner")
    builder = ir.IRBuilder(function.append_basic_block())

    def emit_intrinsic(intrinsic, *args):
        _, codegen = intrinsic._defn(None, *[types.int64] * len(args))
        return codegen(None, builder, None, args)

    emit_intrinsic(intrinsics.pause)
    emit_intrinsic(intrinsics.read_cycle_counter)
    emit_intrinsic(intrinsics.set_float_mode, emit_intrinsic(intrinsics.get_float_mode))
    builder.ret_void()
    return compile_to_assembly(str(module))


if __name__ == "__main__":
    from fastconv.microkernels.definition import get_argument_types

    for kernel in list_microkernels():
        signature = (*get_argument_types(kernel), types.int64, types.int64)
        assembly = compile_to_assembly(njit(signature, error_model="numpy")(kernel.py_func).inspect_llvm(signature))
    intrinsic_assembly = compile_arm_intrinsics().lower()
    assert all(name in intrinsic_assembly for name in ("yield", "cntvct_el0", "fpcr"))
    print("NEON multiply-adds in the GEMM:", assembly.count("fmla") >= 24)
