"""The AVX-512 VNNI path on any CPU: its one special instruction is replaced by what it means.

Run it in a process and a Numba cache of its own.
"""

from llvmlite import ir

from cflow.simd import jit


def check():
    own_path, jit.instruction_set = jit.instruction_set(), lambda: "avx512_vnni"
    from cflow.simd import dot, vector

    def call_llvm(b, name, result, *operands):
        if "vpdpbusd" not in name:
            return vector.call_llvm(b, name, result, *operands)
        assert name == "llvm.x86.avx512.vpdpbusd.512"
        total, unsigned, signed = operands
        wide = ir.VectorType(dot.I32, 64)
        unsigned, signed = (dot._viewed(b, side, dot.I8) for side in (unsigned, signed))
        products = b.mul(b.zext(unsigned, wide), b.sext(signed, wide))
        for byte in range(4):
            total = b.add(total, dot.shuffle(b, products, range(byte, 64, 4)))
        return total

    dot.call_llvm = call_llvm
    dot._SHUFFLES["avx512_vnni"] = dot._SHUFFLES.get(own_path, (16, ""))
    import kernel_checks

    kernel_checks.check_quantised_matvecs(["int8"])
    kernel_checks.check_gguf_formats(["int8"])
    kernel_checks.check_small_pairs()
    kernel_checks.check_ternary_kernels()
    print(dot.bias_of(8))
