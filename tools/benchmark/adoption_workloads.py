"""The programs that adoption.py runs. A timed one returns its pass, which returns its results."""

import contextlib
import gc
import logging
import tempfile
from collections.abc import Callable, Iterator

import torch
from pytorch_workloads import Gpt
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

Pass = Callable[[], object]
PAIRS = range(20_000)


def start_afresh() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False


@contextlib.contextmanager
def step_clock() -> Iterator[Callable[[], float | None]]:
    """Yields a function for the mean seconds between optimizer steps, on the GPU's clock."""
    ends: list[torch.cuda.Event] = []

    def mark(*_: object) -> None:
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()

    def step_seconds() -> float | None:
        if len(ends) < 2:
            return None
        ends[-1].synchronize()
        return float(ends[0].elapsed_time(ends[-1])) / 1000 / (len(ends) - 1)

    with register_optimizer_step_post_hook(mark):
        yield step_seconds


def _pairs(
    make: Callable[[], object], scope: Callable[[], contextlib.AbstractContextManager[object]]
) -> Pass:
    def run() -> None:
        with scope():
            for _ in PAIRS:
                make()

    return run


def tensor() -> Pass:
    like = torch.empty(1024, device="cuda")
    return _pairs(lambda: torch.empty_like(like), contextlib.nullcontext)


def tensor_on_a_side_stream() -> Pass:
    like, stream = torch.empty(1024, device="cuda"), torch.cuda.Stream()
    return _pairs(lambda: torch.empty_like(like), lambda: torch.cuda.stream(stream))


def cupy_array() -> Pass:
    import cupy

    return _pairs(lambda: cupy.empty(1024, cupy.float32), contextlib.nullcontext)


def cupy_array_on_a_side_stream() -> Pass:
    import cupy

    stream = cupy.cuda.Stream()
    return _pairs(lambda: cupy.empty(1024, cupy.float32), lambda: stream)


def _llama() -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
        attn_implementation="eager",
    )
    return transformers.LlamaForCausalLM(config).cuda()


def trainer() -> Pass:
    import transformers

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(8000, (128, 512))]
    settings = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=16,
        num_train_epochs=1,
        bf16=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    runner = transformers.Trainer(_llama(), settings, train_dataset=rows)
    runner.remove_callback(transformers.PrinterCallback)
    return lambda: runner.train().training_loss


def generate() -> Pass:
    model, prompts = _llama().eval(), torch.randint(8000, (8, 64), device="cuda")
    return lambda: model.generate(
        prompts, min_new_tokens=32, max_new_tokens=32, do_sample=False
    ).tolist()


def _language_loss(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def lightning() -> Pass:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = Gpt(8000, 512, 512, 4)

        def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
            return _language_loss(self.model, tokens)

        def configure_optimizers(self) -> object:
            return torch.optim.AdamW(self.parameters())

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    module = Module()
    batches = torch.utils.data.DataLoader(torch.randint(8000, (192, 513)), batch_size=16)

    def run() -> float:
        lightning.Trainer(max_epochs=1, devices=1, barebones=True, deterministic=True).fit(
            module, batches
        )
        return float(module.model.words.sum().item())

    return run


def _training(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], steps: int) -> Pass:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def run() -> float:
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return float(loss.item())

    return run


def timm() -> Pass:
    import timm

    model, images = (
        timm.create_model("resnet50").cuda(),
        torch.randn(64, 3, 224, 224, device="cuda"),
    )
    return _training(model, lambda: model(images).square().mean(), 4)


def fsdp() -> Pass:
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    model, tokens = Gpt(8000, 512, 768, 6).cuda(), torch.randint(8000, (16, 513), device="cuda")
    for module in (*model.blocks[:-1], model):
        fully_shard(module)
    return _training(model, lambda: _language_loss(model, tokens), 6)


def mib_of_102_graphs() -> int:
    """As an inference server captures one model at each batch size, from the largest down."""
    weights = torch.randn(2048, 2048, device="cuda")
    inputs, outputs = torch.randn(1632, 2048, device="cuda"), torch.empty(1632, 2048, device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        (inputs @ weights).sum().item()
    start_afresh()
    before = torch.cuda.memory_reserved()
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in range(102)]
    for graph, rows in zip(graphs, range(1632, 0, -16), strict=True):
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            outputs[:rows] = ((inputs[:rows] @ weights).relu() @ weights).tanh()
    return int(torch.cuda.memory_reserved() - before) >> 20


def largest_batch() -> int:
    """Of a GPT-2, at lengths that change from step to step."""
    start_afresh()
    torch.cuda.set_per_process_memory_fraction((8 << 30) / torch.cuda.mem_get_info()[1])
    model = Gpt(16000, 256, 768, 12).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def trains(batch: int) -> bool:
        try:
            for length in (200, 257, 129, 230, 257):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = _language_loss(
                        model, torch.randint(16000, (batch, length), device="cuda")
                    )
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        except torch.OutOfMemoryError:
            optimizer.zero_grad()
            return False
        return True

    fits, fails = 0, 128
    while fails - fits > 1:
        batch = (fits + fails) // 2
        fits, fails = (batch, fails) if trains(batch) else (fits, batch)
        start_afresh()
    return fits
