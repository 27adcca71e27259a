"""`inspect`, for a model or a bundle."""

from functools import wraps
from typing import Any

from tflite_tac.bundles.each import apply, check_options
from tflite_tac.bundles.report import bundle_report
from tflite_tac.planning.inspect import inspect as inspect_model
from tflite_tac.serde.bundles.reader import find_bundle
from tflite_tac.serde.source import ModelInput


@wraps(inspect_model)
def inspect(model: ModelInput, **options: Any) -> Any:
    bundle = find_bundle(model)
    if bundle is None:
        return inspect_model(model, **options)
    if bundle.chosen is not None:
        return apply(inspect_model, bundle.models[bundle.chosen], **options)
    check_options(bundle, options)
    reports = {name: apply(inspect_model, part, **options) for name, part in bundle.models.items()}
    return bundle_report(bundle, reports)
