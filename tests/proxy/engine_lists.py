"""The routes and request headers of each engine, from engines/*.yaml, with their right treatment.

Each file names its release. The treatments are model-labelled:

    lent       inference or a harmless read: passes, with the engine's key
    assembled  a list of models, which the gateway answers itself
    own_key    passes, with the client's own credentials only
    closed     an admin route
    pool       an admin route that, once opened, has to reach every replica
"""

import ast
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

import yaml

TREATMENTS = ("lent", "assembled", "own_key", "closed", "pool")
ENGINES = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted(Path(__file__).with_name("engines").glob("*.yaml"))
}
_METHODS = {name: [name.upper()] for name in ("get", "head", "post", "put", "patch", "delete")}
_METHODS["websocket"] = ["GET"]


class Listed(NamedTuple):
    method: str
    template: str

    @property
    def path(self):
        return re.sub(r"\{.*?\}", "id-1", self.template)


def routes(engine, *treatments):
    return [
        Listed(method, template)
        for treatment in treatments or TREATMENTS
        for methods, templates in ENGINES[engine].get(treatment, {}).items()
        for method in methods.split(",")
        for template in templates.split()
    ]


def headers(engine, kind):
    return ENGINES[engine].get(f"{kind}_headers", "").split()


def sglang_source(*folders):
    root = Path(importlib.util.find_spec("sglang").origin).parent / "srt"
    return [path.read_text() for folder in folders for path in root.glob(folder)]


def declared_routes(source):
    """Each FastAPI route of a module, with whether SGLang marks it for its admin key."""
    for function in ast.walk(ast.parse(source)):
        decorators = [d for d in getattr(function, "decorator_list", ()) if isinstance(d, ast.Call)]
        names = [ast.unparse(decorator.func) for decorator in decorators]
        for decorator, name in zip(decorators, names, strict=True):
            verb = name.rpartition(".")[2]
            if verb not in (*_METHODS, "api_route"):
                continue
            path = decorator.args[0]
            if isinstance(path, ast.Call):  # os.environ.get(NAME, default)
                path = path.args[1]
            if isinstance(path, ast.Name):  # only there if a variable names it
                continue
            given = [ast.literal_eval(k.value) for k in decorator.keywords if k.arg == "methods"]
            for method in given[0] if given else _METHODS[verb]:
                yield Listed(method, path.value), "auth_level" in names
