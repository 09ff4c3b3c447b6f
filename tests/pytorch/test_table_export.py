import pytest

import opforge
from opforge.torch import EmbeddingTables
from tests.needs import need
from tests.pytorch.table_support import on_each_device, torch

load_file = need("safetensors.torch").load_file


def decayed(device):
    """A module after three steps, and what lookups now see of its rows."""
    op = opforge.load("std.rowwise_adagrad").op(decay="global")
    module = EmbeddingTables(op, [opforge.Table(40, 16, init=1)], device=device, lr=0.1, wd=1)
    every = torch.arange(41, device=device)
    for step in range(3):
        module(every[step * 9 : 30], every[:10]).sum().backward()
    module.set(wd=2)
    with torch.no_grad():
        seen = module(every[:40], every)
    assert (seen - module.weights[0]).abs().max() > 0.1
    return module, seen.cpu()


@on_each_device
def test_a_module_exports_what_it_looks_up(device, tmp_path):
    module, seen = decayed(device)
    module.export(tmp_path / "rows")
    rows = load_file(tmp_path / "rows")["table.0"].view(torch.float16)
    torch.testing.assert_close(rows.float(), seen, rtol=5e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("format", "bias", "error"),
    [
        ("f16", 7, 2**-11),
        ("fp8", 7, 2**-4),
        ("fp8", 14, 2**-4),
        ("int8", 7, 0.005),
        ("int4", 7, 0.07),
    ],
)
def test_fbgemms_inference_tables_serve_the_rows(format, bias, error, tmp_path):
    serving = need("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    module, seen = decayed("cpu")
    module.export(tmp_path / "rows", format, exponent_bias=bias)
    kind = serving.SparseType({"f16": "fp16"}.get(format, format))
    served = serving.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", 40, 16, kind, serving.EmbeddingLocation.HOST)],
        device="cpu",
        output_dtype=serving.SparseType.FP32,
        fp8_exponent_bias=bias,
    )
    served.initialize_weights()
    ((target, _),) = served.split_embedding_weights(split_scale_shifts=False)
    source = load_file(tmp_path / "rows")["table.0"]
    target[:, : source.shape[1]] = source
    every = torch.arange(41, dtype=torch.int32)
    torch.testing.assert_close(served(every[:40], every), seen, rtol=0, atol=error)
