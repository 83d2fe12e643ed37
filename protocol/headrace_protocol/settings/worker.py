"""The worker's settings."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from headrace_protocol.settings.adapters import AdapterSettings
from headrace_protocol.settings.debug import DebugSettings
from headrace_protocol.settings.recurrent import RecurrentSettings
from headrace_protocol.settings.service import ReplicaSettings
from headrace_protocol.settings.speculation import SpeculationSettings

CPU_KV_CACHE_MEMORY_FRACTION = 0.25
_NUMBERS = r"^[0-9]{1,4}(,[0-9]{1,4})*$"
_POST_PROCESSOR = r"[\w.-]+=[\w.]+:[\w.]+"


class WorkerSettings(
    DebugSettings, AdapterSettings, RecurrentSettings, SpeculationSettings, ReplicaSettings
):
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|cuda(:\d+)?)$",
        description="cpu, cuda or cuda:N; auto takes a GPU if there is one",
    )
    device_ids: str | None = Field(
        None,
        pattern=_NUMBERS,
        description="The GPU of each rank on this machine, with commas; 0, 1 and so on, if unset",
    )
    pp_layers: str | None = Field(
        None,
        pattern=_NUMBERS,
        description="How many layers each stage has, with commas; as even as can be, if unset",
    )
    all_reduce: Literal["nccl", "symmetric-memory"] = Field(
        "nccl", description="How GPUs add up small tensors under tp"
    )
    rank_timeout_s: float = Field(
        10, ge=1, le=3600, description="Seconds of one rank's silence after which the others exit"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Of weights and KV; auto is bfloat16 on a GPU and float32 on the CPU"
    )
    quantization: Literal["auto", "none", "fp8"] = Field(
        "auto", description="Of the layers' weights and their inputs; auto is as the checkpoint is"
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="Of keys and values in the cache; auto is dtype"
    )
    random_weights: bool = Field(False, description="Draw weights at random, for benchmarks")
    gpu_weights_fraction: float = Field(
        1, ge=0, le=1, description="The share of the layers' weights that stays on the device"
    )
    max_batch_size: int | None = Field(
        None, ge=1, le=8192, description="The most requests in one step; 1024 on a GPU, else 64"
    )
    max_num_tokens: int | None = Field(
        None, ge=1, le=131_072, description="The most tokens in one step; 8448 on a GPU, else 512"
    )
    max_seq_len: int | None = Field(
        None, ge=2, description="The longest prompt plus output; the model's own, if unset"
    )
    kv_cache_tokens: int | None = Field(
        None, ge=16, description="The size of the KV cache; set from free memory, if unset"
    )
    kv_cache_memory_fraction: float | None = Field(
        None, gt=0, lt=1, description="The share of free memory for KV; 0.9 on a GPU, else 0.25"
    )
    cross_kv_cache_fraction: float | None = Field(
        None, gt=0, lt=1, description="The KV cache's share for cross-attention; 0.5, if unset"
    )
    host_cache_tokens: int = Field(
        0, ge=0, description="The size of the tier of host memory that keeps evicted KV"
    )
    kv_transport: Literal["auto", "nixl", "zmq"] = Field(
        "auto", description="How KV is pulled; auto is NIXL between GPUs that both have it"
    )
    kv_host: str = Field(
        "127.0.0.1",
        pattern=r"^[0-9]{1,3}(\.[0-9]{1,3}){3}$",
        description="The IPv4 address at which other replicas reach this one's KV",
    )
    kv_port: int | None = Field(
        None, ge=1, le=65_000, description="The port for KV, plus the rank; any free one, if unset"
    )
    kv_silence_s: float = Field(
        5, ge=0.5, le=3600, description="Seconds of a source's silence after which a pull fails"
    )
    attention_windows: str | None = Field(
        None,
        pattern=r"^[0-9]{1,9}(,[0-9]{1,9})*$",
        description="Layers' windows, with commas, repeated; 0 is none; the model's own, if unset",
    )
    sink_tokens: int = Field(
        0, ge=0, description="How many of a sequence's first tokens stay in sight of every window"
    )
    prompt_attention: Literal["auto", "flash-attn", "triton"] = Field(
        "auto", description="The GPU kernel for prompts; auto is flash-attn where it can run"
    )
    cuda_graphs: bool = Field(True, description="Replay GPU steps from CUDA graphs")
    post_processors: str | None = Field(
        None,
        pattern=rf"^{_POST_PROCESSOR}(,{_POST_PROCESSOR})*$",
        description="Functions of logits that requests may name, as NAME=module:attribute,...",
    )
    grammar_timeout_s: float = Field(
        10, gt=0, le=3600, description="Seconds that a request's grammar may take to compile"
    )
    profile_steps: str | None = Field(
        None,
        pattern=r"^[0-9]{1,12}-[0-9]{1,12}$",
        description="Steps to time by layer and mark for a profiler, as FIRST-LAST",
    )
    profile_dir: Path | None = Field(None, description="Where to write a trace of those steps")
    cpu_threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Threads for arithmetic on the CPU; from the cores, if unset",
    )

    @property
    def gpu_ids(self) -> list[int]:
        return [int(each) for each in self.device_ids.split(",")] if self.device_ids else []

    @model_validator(mode="after")
    def _refuse_two_choices_of_device(self) -> Self:
        if self.device_ids and self.device not in ("auto", "cuda"):
            raise ValueError(f"device_ids chooses GPUs, so it cannot go with device {self.device}")
        return self
