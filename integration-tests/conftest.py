import pytest


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives the recipe's examples of a file with this content."""
    import datasets

    from finetune import data
    from recipe_models import byte_tokenizer

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def load(content, name="data.jsonl", max_length=2000, tokenizer=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return data.load_examples(tmp_path / name, tokenizer or byte_tokenizer(), max_length, **options)

    return load
