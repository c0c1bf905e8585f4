"""What a `Model` has open: its weights, as a writer or as a judge, or its connection."""

import copy
import gc
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import SecretStr

from tutelage.errors import InputError
from tutelage.options import ModelOptions
from tutelage.options.alignment import ONLINE_STAGES
from tutelage.remote.cost import Cost
from tutelage.store.locate import ModelFiles

if TYPE_CHECKING:
    from tutelage.jobs.api_model import ApiModel
    from tutelage.jobs.judging import OpenJudge
    from tutelage.jobs.open_model import OpenModel
    from tutelage.network.loan import Loan

OPENING = threading.Lock()  # so that threads which share a model share its weights
API = "openai:"


class Handle:
    model_name: str
    _options: ModelOptions
    _files: ModelFiles
    spent = Cost()  # by this object's calls to an API model
    _is_api = False
    _in_use: "OpenModel | ApiModel | None" = None
    _judging: "OpenJudge | None" = None
    _config: Any = None  # of a model from `from_config`
    _loan: "Loan | None" = None  # the user's objects, for a model from `from_transformers`

    def __repr__(self) -> str:
        return f"Model({self.model_name!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the loaded weights, which another process loads for itself, or a key that was passed."""
        keyless = self._options.model_copy(update={"api_key": self._options.api_key and SecretStr("")})
        return vars(self) | {"_in_use": None, "_judging": None, "_options": keyless}

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(self._state_with_key())
        return twin

    def _state_with_key(self) -> dict[str, Any]:
        return self.__getstate__() | {"_options": self._options}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        return twin

    def unload(self) -> None:
        """Free the weights, and stop a server that was started for them. The next call loads them again."""
        if self._in_use is not None:
            self._in_use.close()
        self._in_use = self._judging = None
        gc.collect()

    def _unload_if_outdated(self) -> None:
        if self._loan is not None and self._loan.has_changed() and (self._in_use or self._judging):
            self.unload()

    def _opened(self) -> "OpenModel | ApiModel":
        with OPENING:
            self._unload_if_outdated()
            if self._in_use is None:
                self._in_use = self._open_api() if self._is_api else self._open()
            return self._in_use

    def _scoring(self) -> "OpenModel":
        if self._is_api:
            from tutelage.jobs.scoring import cannot_score

            raise cannot_score("logprobs")
        return cast("OpenModel", self._opened())

    def _open_api(self) -> "ApiModel":
        from tutelage.jobs.api_model import ApiModel

        def add(cost: Cost) -> None:
            with OPENING:
                self.spent += cost

        return ApiModel(self.model_name.removeprefix(API), self._options, add)

    def _open(self, stage: str | None = None) -> "OpenModel":
        from tutelage.jobs.open_model import OpenModel
        from tutelage.network.loading import Loader

        self._check_trained()
        teaching = stage not in (None, "pretrain", *ONLINE_STAGES)  # those teach no template
        name = None if stage else self.model_name
        if self._loan is not None:
            from tutelage.network.borrowed import BorrowedLoader

            return OpenModel(
                BorrowedLoader(self._loan, self.model_name, shares=not stage), teaching=teaching, name=name
            )
        # A fresh copy has nothing cached, as the folder may have been replaced since.
        return OpenModel(Loader(replace(self._files), self._options), teaching=teaching, name=name)

    def _open_judge(self, *, training: bool) -> "OpenJudge":
        from tutelage.jobs.judging import OpenJudge
        from tutelage.network.classifiers import ClassifierLoader

        self._check_trained()
        if self._loan is not None:
            from tutelage.network.borrowed import BorrowedClassifierLoader

            loader = BorrowedClassifierLoader(self._loan, self.model_name, shares=not training, training=training)
            return OpenJudge(loader, teaching=training)
        return OpenJudge(ClassifierLoader(replace(self._files), self._options, training=training), teaching=training)

    def _check_has_weights(self) -> None:
        if self._is_api:
            raise InputError(
                f"{self.model_name} is an API model, whose weights are not here. To learn from its answers, train "
                "another model on its inference; to grade with it, call it from a function."
            )

    def _check_trained(self) -> None:
        self._check_has_weights()
        if self._config is not None:
            raise InputError(
                f"{self.model_name} is only a configuration, with no tokenizer or trained weights. Train it with the "
                "stage pretrain, and use the model that this gives."
            )

    def _content_identity(self) -> dict[str, Any]:
        """What stands for this model in the identity of a function that captures it."""
        return (self._opened() if self._is_api else self._open_as_it_is()).identity()

    def _open_as_it_is(self) -> "OpenModel | OpenJudge":
        self._check_trained()
        scores = self._loan.classifies if self._loan else self._files.is_classifier
        return self._open_judge(training=False) if scores else self._open()
