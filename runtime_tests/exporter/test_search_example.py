import re

from examples import minilm, search
from l2norm import spec
from runtime_tests.exporter.modules import nodes


def test_every_route_finds_the_same_rows_and_the_table_is_not_copied(capsys, tmp_path):
    embedder = minilm.Embedder()
    del embedder.model[0].auto_model.encoder.layer[1:]  # Each layer takes seconds to export.
    texts = search.PRODUCTS[::1999]
    search.export(embedder, tmp_path)
    for name in ("float32", "float16"):
        graph = nodes(tmp_path / f"{name}.onnx")
        (cosine,) = (node for node in graph if node.op_type == spec.COSINE)
        (query,) = (node for node in graph if node.output[0] in cosine.input)
        assert ("table" in cosine.input, query.op_type) == (True, spec.FORWARD)

    tokens = {name: tensor.numpy() for name, tensor in embedder.tokenize(texts[4:5]).items()}
    table = search.padded(embedder.model.encode(texts), rows=50)
    search.compare(search.searches(tmp_path, tokens, table, threads=1), texts)
    hits = re.findall(r"  (\d\.\d+)  (.*)", capsys.readouterr().out)
    assert hits[0] == ("1.000", texts[4])
    assert hits[:9] == hits[:3] * 3
    assert [text for _, text in hits[9:]] == [text for _, text in hits[:3]]
