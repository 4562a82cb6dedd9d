import pytest
import yaml

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import load_recipe
from skerry.learner.client.inputs import RunInputs
from skerry.learner.tasks.language.task import LanguageTask


@pytest.fixture
def inputs(tmp_path, model):
    """Makes the language task of a recipe with this data."""

    def make(path, sections=(), **data):
        recipe = {"model": {"name": str(model)}, "data": {"path": str(path), **data}}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | dict(sections)))
        return LanguageTask(RunInputs(new_run("fleet", load_recipe(tmp_path / "recipe.yaml"))))

    return make


@pytest.fixture
def read(inputs, tmp_path):
    def read(path, content=None, **data):
        if content is not None:
            (tmp_path / path).write_bytes(content.encode() if isinstance(content, str) else content)
        (cache,) = (it.cache for it in inputs(path, **data).data.all_rows().values())
        return [cache[index] for index in range(len(cache))]

    return read
