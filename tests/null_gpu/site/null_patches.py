"""Patches for a job whose device returns only zeros, and whose NCCL transfers nothing.

Each function patches one module, right after its import. Nothing here changes what a step launches.
"""

import dataclasses
import json
import math
import os
import struct
from unittest import mock

STAND_IN = "a null GPU that computes nothing, so no figure here is a GPU's"
AFTER_IMPORT = {}


def after_import(name):
    return lambda patch: AFTER_IMPORT.setdefault(name, patch)


def wrap(owner, name):
    """Replaces a function by the decorated one, which gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *args, **kw: new(original, *args, **kw))


@after_import("llmb_run.train.session")
def label_the_result(session):
    @wrap(session.Session, "__init__")
    def _(original, self, *args):
        original(self, *args)
        self.stand_ins.append(STAND_IN)

    # With no peak there is no MFU, which would be far above 100%.
    session.provenance.peak = lambda *_: None


@after_import("llmb_run.train.world")
def coordinate_over_gloo(world):
    @wrap(world, "join_world")
    def _(original, spec):
        joined = original(spec)
        return dataclasses.replace(joined, control=world.dist.new_group(backend="gloo"))


@after_import("torch.distributed.device_mesh")
def tell_nccl_the_size_of_a_split(device_mesh):
    import torch.distributed.distributed_c10d as c10d

    @wrap(c10d, "_new_process_group_helper")
    def _(original, size, *args, **options):
        os.environ["NULL_CUDA_SPLIT"] = str(size)
        return original(size, *args, **options)

    for module in (c10d, device_mesh):

        @wrap(module, "split_group")
        def _(original, *args, split_ranks, **options):
            os.environ["NULL_CUDA_SPLIT"] = str(len(split_ranks[0]))
            return original(*args, split_ranks=split_ranks, **options)


@after_import("torch.nn.parallel.distributed")
def keep_ddps_first_buckets(ddp):
    """DDP reads their new order back from the device."""
    ddp.dist.Reducer._rebuild_buckets = lambda self: False


@after_import("torch._inductor.config")
def skip_tuning(config):
    config.triton.autotune_pointwise = False


@after_import("llmb_run.train.models.experts")
def route_evenly(experts):
    """With learned routing, the host reads how many rows each expert gets."""

    @wrap(experts.Experts, "_loads")
    def _(original, self, counts, rows):
        def read_evenly(both):
            read = both.to("cpu")
            share, left_over = divmod(len(rows), counts.shape[1])
            read += share
            read.flatten(2)[..., 0] += left_over
            return read

        with mock.patch.object(experts.torch.Tensor, "cpu", read_evenly):
            return original(self, counts, rows)


@after_import("transformers.masking_utils")
def find_one_example_in_each_row(masking):
    """For a padded batch, transformers asks the device. A "no" would give attention a mask."""

    @wrap(masking, "find_packed_sequence_indices")
    def _(original, *args):
        original(*args)


@after_import("llmb_run.checks.pairs")
def mark_the_fourth_message_as_the_last(pairs):
    @wrap(pairs.Pairs, "_receive")
    def _(original, self, partner):
        markers = [[pairs._MORE] * 3] * 3 + [[pairs._LAST] * 3]
        with mock.patch.object(self, "_markers", side_effect=markers):
            return original(self, partner)


@after_import("llmb_run.train.models.random_init")
def draw_no_weights(random_init):
    """Initialising a full-size model's weights takes minutes."""
    random_init.RandomInitModel._values = lambda self, name, offsets, size: random_init.torch.empty(
        size, device=self._device
    )


@after_import("llmb_run.train.finetune.random_model")
def write_weights_as_a_hole(random_model):
    """A sparse file of zeros, so that a full-size model needs no memory and no disk."""
    import torch

    def write(folder, architecture, seed):
        from transformers import AutoConfig, AutoModelForCausalLM

        if folder.exists():
            return folder
        settings = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "dtype": "bfloat16"}
        config = AutoConfig.for_model(**architecture | settings)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name, weight in model.named_parameters():
            start, end = end, end + 2 * math.prod(weight.shape)
            header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with random_model.atomic_folder(folder) as draft:
            config.save_pretrained(draft)
            random_model.byte_tokenizer().save_pretrained(draft)
            with (draft / "model.safetensors").open("wb") as file:
                file.write(struct.pack("<Q", len(text)) + text)
                file.truncate(file.tell() + end)
        return folder

    random_model.write_random_model = write
