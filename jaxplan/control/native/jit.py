"""From LLVM's text to machine code or PTX, and machine code into this process.

llvmlite is imported on first use, so a program with no kernel does not wait for it.
"""

import functools
import hashlib
import itertools
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxplan.control.native.ir.values import Unfusable
from jaxplan.core.folders import is_private
from jaxplan.core.identity.hashes import hash_text

_lock = threading.RLock()
"""LLVM's target machines and its linker serve one thread at a time."""
_libraries: list[Any] = []
"""XLA never forgets a handler, so what has been loaded stays."""
_numbers = itertools.count()
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Processor(NamedTuple):
    """A processor, as LLVM names it."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def host() -> Processor:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def _target(machine: Processor) -> Any:
    try:
        target = _llvm().Target.from_triple(machine.triple)
    except RuntimeError:
        raise Unfusable(f"this llvmlite cannot compile for {machine.triple}") from None
    options = {} if _is_gpu(machine) else {"reloc": "pic", "codemodel": "small"}
    return target.create_target_machine(machine.cpu, machine.features, opt=2, **options)


def _is_gpu(machine: Processor) -> bool:
    return machine.triple.startswith("nvptx")


def digest(text: str, machine: Processor) -> str:
    """A name for what `text` compiles to."""
    content = "\n".join([text, *machine, str(_llvm().llvm_version_info)])
    return hash_text(content)


def compiled(text: str, machine: Processor) -> bytes:
    """An object file, or PTX for a GPU. It is kept beside JAX's persistent cache, if one is on."""
    file = _cache_file(digest(text, machine))
    if file:
        with suppress(OSError):
            saved = file.read_bytes() if is_private(file.parent) else b""
            # A damaged file would be run as code, so each starts with a hash of the rest.
            checksum, code = saved[:_CHECKSUM_BYTES], saved[_CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(code).digest():
                return code
    code = _compile(text, machine)
    if file:
        with suppress(OSError):
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as temporary:
                temporary.write(hashlib.sha256(code).digest() + code)
            os.replace(temporary.name, file)
    return code


def _cache_file(name: str) -> Path | None:
    settings = jax.config.values
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    return Path(folder, "jaxplan-kernels", name) if folder and "://" not in str(folder) else None


def _compile(text: str, machine: Processor) -> bytes:
    llvm = _llvm()
    with _lock:
        target = _target(machine)
        header = f'target datalayout = "{target.target_data}"\ntarget triple = "{machine.triple}"\n'
        # A context of its own, or LLVM would keep every kernel's types and constants for ever.
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(header + text, context) as module,
        ):
            module.verify()
            # The builder has done most of what LLVM's optimiser would, in far less time.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(target, llvm.PipelineTuningOptions(2)))
            if _is_gpu(machine):
                return target.emit_assembly(module).encode()
            return target.emit_object(module)


@functools.cache
def _linker() -> Any:
    # Code reaches its constants by 32-bit offsets, so JITLink keeps an object in one block. LLVM's
    # older linker maps each section apart, and aborts the process if two land over 2 GB apart:
    # https://github.com/llvm/llvm-project/issues/71963
    return _llvm().create_lljit_compiler(_target(host()), use_jit_link=True)


def load(code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> list[int]:
    """Link an object file into this process, and give the addresses of its `exports`."""
    with _lock:
        builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        _libraries.append(library := builder.link(_linker(), f"library{next(_numbers)}"))
        return [library[name] for name in exports]
