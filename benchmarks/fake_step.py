"""Running the real training step on fake ranks and fake tensors, and counting what it does.

Blocks are traced by Dynamo and split into forward and backward by Inductor's partitioner, so they
save what a compiled block saves. No kernels are built. Instead, inside a graph only the tensors
around matmuls and attention are counted, since Inductor fuses what lies between them. A fused
kernel reads its inputs only when its result is needed, so they stay until then.
"""

import contextlib
import weakref
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import measure  # noqa: F401  (puts the tests' helpers on the path)
import numpy as np
import torch
import torch.distributed as dist
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.train.data.step import Step
from llmb_run.train.finetune import batching
from llmb_run.train.models import fp8
from llmb_run.train.models.nf4 import import_bitsandbytes
from llmb_run.train.models.pretrained import PretrainedModel
from llmb_run.train.monitoring.progress import Progress
from llmb_run.train.optimizer import Optimizer
from llmb_run.train.parallel import parallelize as parallel_module
from llmb_run.train.world import World
from support.ranks import load_workload

aten = torch.ops.aten


class Counting(TorchDispatchMode):
    """Live storages, FLOPs and collectives, of the operators that reach the device."""

    def __init__(self, compiler):
        super().__init__()
        self._compiler = compiler
        self._sizes = {}
        # For each storage that would be fused away, those from which it is computed.
        self._fused_inputs = weakref.WeakKeyDictionary()
        self._live = self.peak = self.flops = self.collectives = 0

    def __enter__(self):
        resize = torch.UntypedStorage.resize_

        def resized(storage, size):
            """FSDP frees a tensor by shrinking its storage."""
            resize(storage, size)
            self.note(storage)

        self._patch = mock.patch.object(torch.UntypedStorage, "resize_", resized)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def note(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self._live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self._live)
        self._fused_inputs.pop(storage, None)

    def _forget(self, key):
        self._live -= self._sizes.pop(key)

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, FakeTensor) for kind in types):
            return NotImplemented  # a DTensor comes back as operators on its local tensor
        output = operator(*args, **kwargs or {})
        flops = flops_of(operator.overloadpacket, args, kwargs or {}, output)
        is_transfer = any(word in operator.name() for word in ("gather", "reduce", "all_to_all"))
        is_collective = "c10d" in operator.namespace and is_transfer
        self.flops += flops
        if is_collective:
            self.collectives += 1
        if flops or is_collective or not self._compiler.is_in_graph:
            self.note_all(args)
            self.note_all(output)
        else:
            inputs = storages_of(args)
            for storage in storages_of(output):
                if storage not in inputs:
                    self._fused_inputs[storage] = inputs
        return output

    def note_all(self, values):
        for storage in storages_of(values):
            self.note(storage)


def storages_of(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    local = [each._local_tensor if isinstance(each, DTensor) else each for each in tensors]
    return [tensor.untyped_storage() for tensor in local if not tensor.is_meta]


def flops_of(operator, args, kwargs, output):
    """An operator's FLOPs by torch's formulas, where attention is unmasked, as in our count."""
    if operator is aten._scaled_dot_product_flash_attention_for_cpu:
        return flop_counter.sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
    if operator is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return flop_counter.sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
    if str(operator) == "torch_attn._varlen_attn":
        return 4 * args[0].numel() * args[5]
    if str(operator) == "torch_attn._varlen_attn_backward":
        return 10 * args[0].numel() * args[8]
    if operator is aten._grouped_mm:
        # Every row meets one expert's matrix. For a weight's gradient, the rows are the inner size.
        return 2 * args[0].numel() * args[1].shape[-1]
    if operator is aten.addmm_:
        operator = aten.addmm
    if str(operator) == "bitsandbytes.gemm_4bit":
        return 2 * output.numel() * args[0].shape[-1]
    formula = flop_counter.flop_registry.get(operator)
    return formula(*args, **kwargs, out_val=output) if formula else 0


class FusedRmsNorm(torch.autograd.Function):
    """Saves what CUDA's kernel saves. The CPU's is made of several operators, and saves more."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


class Compiler:
    """In place of torch.compile. Counts the blocks whose forward pass ran a compiled graph."""

    def __init__(self):
        self.graphs_run = 0
        self.per_block = Counter()
        self.is_in_graph = False
        self.on_outputs = None
        self._compile = torch.compile
        self._backend = aot_autograd(
            fw_compiler=self._runner,
            partition_fn=min_cut_rematerialization_partition,
            decompositions=select_decomp_table,
        )

    def __call__(self, function, fullgraph, options=None):
        return self._compile(function, fullgraph=fullgraph, backend=self._backend)

    def _runner(self, graph, example_inputs):
        graph.graph.set_codegen(torch.fx.graph._BoxedCodeGen())  # frees each input after its use
        graph.recompile()

        def run(inputs):
            self.graphs_run += 1
            self.is_in_graph = True
            try:
                outputs = graph.forward(inputs)
            finally:
                self.is_in_graph = False
            self.on_outputs(outputs)
            return outputs

        run._boxed_call = True
        return run

    def watch(self, blocks):
        for block in blocks:
            block.register_forward_pre_hook(lambda block, _: self._note(block, -1))
            block.register_forward_hook(lambda block, *_: self._note(block, 1))

    def _note(self, block, sign):
        self.per_block[block] += sign * self.graphs_run


def count_step(spec, rank):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=spec.scale)
    world = World(rank, spec.scale, 0, torch.device("cpu"), "fake", dist.HashStore())
    session = SimpleNamespace(spec=spec, world=world, stand_ins=[])
    compiler = Compiler()
    with stand_ins(spec, compiler), FakeTensorMode(allow_non_fake_inputs=True):
        if "tp" in spec.params:
            parallel, step = pretraining(session)
        else:
            parallel, step = fine_tune(session)
        compiler.watch(parallel.blocks)
        optimizer = Optimizer(parallel, spec.dtype)
        # The first step makes Adam's state and compiles. The second is as all that follow.
        for _ in range(2):
            compiler.per_block.clear()
            with Counting(compiler) as counting:
                compiler.on_outputs = counting.note_all
                counting.note_all(resident_tensors(parallel, optimizer))
                parallel.accumulate(step, optimizer.scaler.scale, Progress(world.device))
                collectives = counting.collectives
                optimizer.step(1e-4)
    passes = len(step.micro_batches)
    # A block with experts has a graph for its attention, and one for their activation.
    graphs = 2 if parallel.mixtures else 1
    return {
        "tracked_gb": round(counting.peak / 1e9, 2),
        "executed_over_model_flops": round(counting.flops * spec.scale / step.flops, 3),
        "collectives": round(collectives / passes),
        "blocks": len(parallel.blocks),
        "compiled_blocks": sum(runs == graphs * passes for runs in compiler.per_block.values()),
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
    }


def resident_tensors(parallel, optimizer):
    """The tensors that exist before a step."""
    state = [value for values in optimizer.adamw.state.values() for value in values.values()]
    return [*state, *parallel.model.parameters(), *getattr(parallel.model, "buckets", ())]


def pretraining(session):
    task = load_workload(session.spec.workload)(session)
    return task.build(), task.step(1)


def fine_tune(session):
    """A model and a step of full-length examples, all supervised, as the estimate assumes."""
    spec = session.spec
    params = FinetuneParams.of(session.spec.params)
    is_packed = params.batching == "unpadded"
    model = PretrainedModel("random", params, session, is_packed)
    parallel = parallel_module.parallelize(model, params, spec.dtype, session.world)
    length = params.seq_len
    count = params.batch_size * params.grad_accum * spec.scale
    examples = [(np.zeros(length, np.int32), np.arange(length) > 0)] * params.batch_size
    batch = batching.packed(examples, 1) if is_packed else batching.padded(examples, length)
    tokens = count * length
    flops = model.cost.flops(tokens, tokens, count * length**2)
    return parallel, Step([batch] * params.grad_accum, count, tokens, tokens, tokens, flops)


@contextlib.contextmanager
def stand_ins(spec, compiler):
    """Patch what needs real values, or differs on a GPU."""

    def from_pretrained(folder, attn_implementation, **options):
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(**spec.architecture)
        with mock.patch("transformers.PreTrainedModel._initialize_weights"):
            return AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation)

    patches = {
        "torch.compile": compiler,
        "llmb_run.train.parallel.parallelize._wrap_in_ddp": with_buckets,
        "llmb_run.train.models.fp8._torchao": lambda emulated, convert=fp8._torchao: convert(False),
        "llmb_run.train.models.attention.prepare_kernel": lambda _: True,
        "llmb_run.train.models.random_init.normal_region": lambda _, __, size: torch.empty(size),
        # The fake mode keeps a weak reference to each tensor, which would stop Module.to.
        "weakref.getweakrefs": lambda _: [],
    }
    if "tp" not in spec.params:
        patches["transformers.AutoModelForCausalLM.from_pretrained"] = from_pretrained
        # CUDA's dropout saves a mask of bytes, and the CPU's one of floats.
        patches["torch.nn.Dropout.forward"] = lambda layer, x: torch.native_dropout(
            x, layer.p, True
        )[0]
        if spec.params["adapter"] == "qlora":
            code = import_bitsandbytes().functional.create_dynamic_map()
            patches["bitsandbytes.functional.create_dynamic_map"] = lambda: code
    elif not spec.params["compile"]:
        patches["torch.nn.RMSNorm.forward"] = lambda norm, x: FusedRmsNorm.apply(x, norm.weight)
    with contextlib.ExitStack() as stack:
        # A mesh needs real tensors. DTensor infers shapes on whole ones, which no device holds.
        for owner, name in (
            (parallel_module, "weight_meshes"),
            (parallel_module, "context_group"),
            (DeviceMesh, "__getitem__"),
            (DeviceMesh, "_concatenate"),
            (ShardingPropagator, "_propagate_tensor_meta_non_cached"),
        ):
            stack.enter_context(
                mock.patch.object(owner, name, outside_fake_mode(getattr(owner, name)))
            )
        for target, replacement in patches.items():
            stack.enter_context(mock.patch(target, replacement))
        yield


def outside_fake_mode(function):
    def call(*arguments, **options):
        with _disable_current_modes():
            return function(*arguments, **options)

    return call


def with_buckets(model, world):
    """In place of DDP, whose reducer reads real memory. It moves each gradient into a bucket."""
    model.buckets = []
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        model.buckets.append(torch.zeros_like(parameter))
        parameter.register_post_accumulate_grad_hook(
            lambda weight, bucket=model.buckets[-1]: setattr(weight, "grad", bucket)
        )
    return model
