import re

from examples import minilm, search


def test_every_route_finds_the_same_rows(capsys, tmp_path):
    embedder = minilm.Embedder()
    del embedder.model[0].auto_model.encoder.layer[1:]  # Each layer takes seconds to export.
    texts = search.PRODUCTS[::1999]
    search.search(embedder, texts, query=texts[4], folder=tmp_path)
    printed = capsys.readouterr().out
    assert "CosineSimilarity" in printed
    hits = re.findall(r"  (\d\.\d+)  (.*)", printed)
    assert hits[0] == ("1.000", texts[4])
    assert hits == hits[:3] * 3
