"""A contract for import-linter, which `pyproject.toml` names."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """A module whose name starts with an underscore is imported only from within its package."""

    def check(self, graph, verbose):
        found = [
            (importer, module)
            for module in sorted(graph.modules)
            for package, _, name in [module.rpartition(".")]
            if package.startswith("perturbax") and name.startswith("_") and name != "__main__"
            for importer in graph.find_modules_that_directly_import(module)
            if not f"{importer}.".startswith(f"{package}.")
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for importer, module in check.metadata["found"]:
            output.print_error(f"{importer} imports {module}")
