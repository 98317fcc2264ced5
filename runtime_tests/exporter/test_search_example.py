import re

import pytest
import torch

import l2norm
from examples import minilm, search
from l2norm import spec
from runtime_tests.exporter.modules import nodes


@pytest.fixture(scope="module")
def embedder():
    embedder = minilm.Embedder()
    del embedder.model[0].auto_model.encoder.layer[1:]  # Each layer takes seconds to export.
    return embedder


def assert_nothing_is_copied(path, op_type):
    graph = nodes(path)
    (cosine,) = (node for node in graph if node.op_type == op_type)
    (query,) = (node for node in graph if node.output[0] in cosine.input)
    assert ("table" in cosine.input, query.op_type) == (True, spec.FORWARD)


class SearchByBroadcast(search.Search):
    def forward(self, input_ids, attention_mask, table):
        return torch.cosine_similarity(self.embedder(input_ids, attention_mask), table)


def test_no_expand_copies_the_query_behind_an_encoder(embedder, path):
    inputs = (*embedder.tokenize([search.QUERY]).values(), torch.ones(5, 384))
    shapes = tuple({axis: torch.export.Dim.DYNAMIC} for axis in (1, 1, 0))
    l2norm.export(SearchByBroadcast(embedder), inputs, path, dynamic_shapes=shapes)
    assert_nothing_is_copied(path, spec.COSINE)


def test_every_route_finds_the_same_rows(embedder, capsys, tmp_path):
    texts = search.PRODUCTS[::1999]
    search.export(embedder, tmp_path)
    for name in ("float32", "float16"):
        assert_nothing_is_copied(tmp_path / f"{name}.onnx", spec.PAIRWISE)
    tokens = {name: tensor.numpy() for name, tensor in embedder.tokenize(texts[4:5]).items()}
    table = search.padded(embedder.model.encode(texts), rows=50)
    search.compare(search.searches(tmp_path, tokens, table, threads=1), texts)
    hits = re.findall(r"  (\d\.\d+)  (.*)", capsys.readouterr().out)
    assert hits[0] == ("1.000", texts[4])
    assert hits[:9] == hits[:3] * 3
    assert [text for _, text in hits[9:]] == [text for _, text in hits[:3]]
