"""The run that a call asks for: its settings, from the model, the data, the options and any run that came before."""

from typing import Any

from pyro.infer import ELBO

from pyro_eavae.data.dataset import Data
from pyro_eavae.errors import UsageError
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.runs import migrate
from pyro_eavae.runs.manifest import USUAL_LOSS, DataRecord, Manifest, Parent, Provenance, differences, short_digest
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.planning import check_data, make_plan

PLAN_OPTIONS = {*Plan.model_fields, "epochs"}


def plan_run(vae: EAVAE, data: Data, options: dict[str, Any], saved: Provenance | None = None) -> Provenance:
    """`options` are those of `fit`, and `data` is settled. A `saved` run goes on only if the call agrees with it."""
    before: Provenance | None = vae.provenance
    parent = None
    if not vae.parts.are_as_built:
        parent = Parent(digest=short_digest(vae), path=str(before.path) if before and before.path else None)
    defaults = _inherited_plan(before.settings.plan) if before and before.settings.is_finished else {}
    if saved:
        migrate.adapt_model(saved.settings, vae)
        if (before and before.path == saved.path) or migrate.had_other_presets(saved.settings):
            # The call cannot tell how such a run began.
            parent, defaults = saved.settings.parent, dict(saved.settings.plan)
    if "epochs" in options:
        defaults.pop("steps", None)

    check_data(vae, data)
    settings = Manifest.checked(
        architecture=vae.architecture,
        variant=options.get("variant"),
        has_detector=bool(options.get("detector", True)),
        own_parts=vae.parts.user_classes,
        own_constants=own_constants(vae),
        parent=parent,
        data=DataRecord.of(data),
        plan=make_plan(vae, data, **defaults | {name: options[name] for name in options.keys() & PLAN_OPTIONS}),
        loss=_describe_loss(options.get("loss")),
    )
    if saved is None:
        run_id = short_digest([settings.defining_settings(), vae, data.split_record and data.split_record.as_tensors()])
        run = Provenance(settings, data.preparation, data.split_record).with_settings(run_id=run_id)
        return run.with_data_record(is_kept=bool(options.get("keep_data")))

    # The data was compared when it was settled, and a user's code is compared when the saved weights go in.
    old, of_the_data = saved.settings, (*saved.settings.data.defining_settings(), *settings.data.defining_settings())
    if listed := differences(old.defining_settings(), settings.defining_settings(), of_the_data):
        raise UsageError(f"The run in {saved.path} has other settings: {listed}. Give another --out.")
    if vae.queries.reads_labels and old.data.labels != settings.data.labels:
        raise UsageError(f"The run in {saved.path} was trained on other labels. Give another --out.")
    run = saved.with_settings(variant=settings.variant or old.variant, has_detector=settings.has_detector)
    return run.with_data_record(source=data.source)  # it may have moved


def _inherited_plan(plan: Plan) -> dict[str, Any]:
    """A parent's plan. Its KL weights stay where they ended, and its filters are not started again."""
    beta_z, beta_s = plan.final_betas
    return dict(plan) | {"beta_z": beta_z, "beta_s": beta_s, "warm_start": False}


def own_constants(vae: EAVAE) -> str | None:
    """Saved weights would overwrite these values of a user's modules, and so hide that the user has changed them."""
    modules = [module for module in vae.modules() if not type(module).__module__.startswith("pyro_eavae.")]
    tensors = [each for module in modules for each in (*module.buffers(False), *module.parameters(False))]
    return short_digest([each for each in tensors if not each.requires_grad]) if vae.parts.user_classes else None


def _describe_loss(loss: ELBO | None) -> str:
    if loss is None:
        return USUAL_LOSS
    options = {name: getattr(loss, name) for name in ("num_particles", "alpha") if hasattr(loss, name)}
    return f"{type(loss).__name__}({', '.join(f'{name}={value}' for name, value in options.items())})"
