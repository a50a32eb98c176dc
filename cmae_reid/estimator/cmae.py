"""`CMAE`, the estimator that users fit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from cmae_reid.arrays import validate_matrix
from cmae_reid.errors import InputError, StorageError, validate_settings
from cmae_reid.estimator import selection
from cmae_reid.estimator.base import CoupledEstimator, SharedSettings
from cmae_reid.estimator.encoders import CoupledEncoders, check_raw_features_allowed
from cmae_reid.estimator.hyperparameters import Hyperparameters, Parameters, get_candidate_values
from cmae_reid.estimator.loading import load_encoders
from cmae_reid.estimator.paper_solver import Paper
from cmae_reid.estimator.selection import apply_user_parameters, list_paper_candidates, list_spectral_candidates
from cmae_reid.estimator.solution import Candidate
from cmae_reid.estimator.training_set import TrainingSet
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.serialization.legacy_formats import RAW_FEATURE_ENCODERS, upgrade_model
from cmae_reid.serialization.schema import ModelState
from cmae_reid.stores.model_files import detect_file_kind, load_model_file, save_model_file


class CMAE(Hyperparameters, CoupledEstimator):
    """Two coupled linear encoders that make gallery features and degraded probe features comparable. It takes arrays.

    Parameters that are None are selected automatically, by cross-validation if there are enough training people. A
    value fixes that one parameter, and a list gives values to choose among.

    Args:
        solver: "spectral", this project's extension, or "paper", the published objective.
        alpha: The weight of the bridge term.
        noise: The strength of the marginalised noise. For "paper", the probability that a value is zeroed.
        tie: Spectral: how strongly the two encoders are pulled together.
        keep: Spectral: above 1, directions with no variance in the training rows are kept.
        match: Spectral: the weight of the matching pairs.
        track: Spectral: the weight of the scatter within tracks.
        whiten: Spectral: the weight of the scatter of all the probes, a substitute for tracks.
        lambda1, lambda2: Paper: the weights of the matching and the non-matching pairs.
        directions: Paper: the size of the PCA basis.
        hidden: Paper: the hidden layer's size as a fraction of `directions`, up to `dim`.
        blend: The weight, from 0 to 1, of the bridge row's code in a gallery code.
        unit_length: Whether codes are scaled to length 1, which makes their distance a cosine.
        max_length: Without `unit_length`, longer codes are scaled down to this. 0 sets no limit.
        bands: Spectral: how many horizontal bands of the image get a model of their own. It needs `heights`.
        hubness: Spectral: the penalty for gallery codes that lie near many probes. It takes one value of the code.
        dim: The maximum code dimension.
        blocks: The widths of the feature blocks, which are normalised separately.
        block_weights: Each block's share of the squared length, or a list of such lists to choose among.
        folds: For cross-validation: 3, or 5 for "paper".
        choose_by: What cross-validation compares: "rank" for search, or "auc" for verifying pairs.
        random_state: Seeds the folds.

    Attributes:
        params_: Every value that was used, chosen or given. `CMAE(**params_)` fits the same model.
        encoders_: The normalisers and projections.
        details_: What the paper's solver adds, which `Mh_`, `P_` and `objective_` read.
        requires_adapters_: Whether it was loaded from a model with adapters, and so rejects raw features.
        path_: That model's file, from which `ProbeEncoder` and `GalleryEncoder` read the adapters.
    """

    requires_adapters_ = False
    path_: Path | None = None

    @property
    def accepts_pseudo_labels(self) -> bool:
        """Whether a fit without labels may refit on pseudo-labels."""
        return self.solver == "spectral" and self.match is None

    def _validate_parameters(self) -> Any:
        return validate_settings(Parameters, {name: getattr(self, name) for name in Parameters.model_fields}, "CMAE")

    def get_settings(self) -> SharedSettings:
        """Return the validated constructor parameters."""
        provided = self._validate_parameters()
        if provided.solver == "spectral":
            return SharedSettings(
                provided.bands,
                provided.hubness,
                provided.dim,
                provided.folds or 3,
                provided.random_state,
                provided.choose_by,
            )
        if provided.hubness or (provided.bands or 1) > 1:
            raise InputError(f"{'hubness' if provided.hubness else 'bands'} needs the spectral solver. Leave it out.")
        return SharedSettings(
            1, 0.0, provided.dim or Paper.dim, provided.folds or 5, provided.random_state, provided.choose_by
        )

    def check_parameters(self) -> None:
        """Raise an `InputError` for a parameter that is invalid, or that the solver lacks. It needs no data."""
        self.get_settings()
        rows = np.eye(2)
        self._list_candidates(TrainingSet.from_arrays(rows, rows, rows), bands=1)

    def _list_candidates(self, training: TrainingSet, bands: int) -> list[Candidate]:
        provided = self._validate_parameters()
        if provided.solver == "paper":
            return apply_user_parameters(
                list_paper_candidates(provided.dim or Paper.dim), get_candidate_values(provided)
            )
        return apply_user_parameters(list_spectral_candidates(training, bands), get_candidate_values(provided))

    def _select_candidate(
        self, scores: Sequence[selection.FoldScores], candidates: Sequence[Candidate], bands: int
    ) -> int:
        if self.solver == "paper" or self.choose_by == "auc":
            return selection.find_best_index(scores, self.choose_by)
        return selection.select_candidate(
            scores, [candidate.unit_length for candidate in candidates], trust_labels=bands > 1
        )

    def fit_training_set(self, training: TrainingSet, hold_out: bool = False) -> Self:
        """Fit on a validated `TrainingSet`. With `hold_out`, keep the folds' held-out codes."""
        super().fit_training_set(training, hold_out)
        arguments = self.get_params()
        used = {name: value for name, value in self.params_.items() if name in arguments}
        self.params_ = {"solver": self.solver} | used
        self.requires_adapters_, self.path_ = False, None
        return self

    def _get_encoders(self) -> CoupledEncoders:
        check_raw_features_allowed(self.requires_adapters_)
        return super()._get_encoders()

    def _get_paper_detail(self, name: str) -> np.ndarray:
        super()._get_encoders()
        if name not in self.details_:
            raise AttributeError(f'Only CMAE(solver="paper") has {name}.')
        return self.details_[name]

    @property
    def Mh_(self) -> np.ndarray:
        """The paper's gallery auto-encoder: (features, dim), with orthonormal columns."""
        return self._get_paper_detail("Mh")

    @property
    def Ml_(self) -> np.ndarray:
        """The paper's auto-encoder for bridge and probe rows. It is the probe projection itself."""
        self._get_paper_detail("Mh")
        return self.encoders_.probe_projection

    @property
    def P_(self) -> np.ndarray:
        """The paper's (dim, dim) mapping from the gallery's hidden layer to the probes'."""
        return self._get_paper_detail("P")

    @property
    def objective_(self) -> np.ndarray:
        """The paper's J at the start and after each iteration."""
        return self._get_paper_detail("objective")

    def decode(self, codes: Any) -> np.ndarray:
        """Return the paper's full-size outputs, Ml P Mh' x or Ml Ml' y, which have the same distances as `codes`."""
        return validate_matrix(codes, "codes", self.Ml_.shape[1]) @ self.Ml_.T

    @classmethod
    def from_encoders(cls, encoders: Any, record: Mapping[str, Any], requires_adapters: bool = False) -> Self:
        """Return a fitted model with these encoders, which may be fused, and the parameters in `record`."""
        model = cls(**record["given"])
        model.encoders_, model.params_, model.details_ = encoders, record["used"], record["details"]
        model.requires_adapters_ = requires_adapters
        return model

    def save(self, path: StrPath) -> None:
        """Write the encoders and the parameters atomically. The file of an image model is never replaced."""
        encoders = self._get_encoders()
        if detect_file_kind(path) == "model" and (load_model_file(path).parts.get("matcher") or {}).get("extractor"):
            raise StorageError(f"{path} is an image model, and would lose its extractor. Choose another name.")
        state: ModelState = {
            "given": self.get_arguments(),
            "used": self.params_,
            "details": self.details_,
            "encoders": encoders.to_state(),
        }
        save_model_file(path, {"model": state})

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read the encoders from a model file, or from a gallery. `Matcher.load` also reads the extractor."""
        file = load_model_file(path)
        with file.read_part("model") as part:
            state = upgrade_model(part)
            extractor = file.parts.get("matcher", {}).get("extractor") or {}
            backbone = extractor.get("backbone") or {}
            has_adapters = bool(backbone.get("sets") or backbone.get("camera_adapters"))
            if raw_feature_encoders := file.parts.get(RAW_FEATURE_ENCODERS):
                model = cls.from_encoders(CoupledEncoders.from_state(raw_feature_encoders), state)
            else:
                model = cls.from_encoders(load_encoders(state["encoders"]), state, has_adapters)
        model.path_ = Path(path).absolute() if has_adapters else None
        return model
