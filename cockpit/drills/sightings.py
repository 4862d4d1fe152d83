"""What an inspection saw, in a sentence for the timeline."""

from cockpit.drills.run import Run


def sighting(inspection: str, run: Run) -> str:
    if inspection == "inspect_gradients":
        layers = run.gradient_stats()
        for flag, verb in (("is_exploding", "explodes"), ("is_vanishing", "vanishes")):
            if count := sum(layer[flag] for layer in layers):
                return f"The gradient {verb} in {count} of {len(layers)} layers."
        return f"The gradient is normal in all {len(layers)} layers."
    if inspection == "inspect_data_batch":
        return f"{run.data['class_overlap_score']:.0%} of the validation set is trained on."
    if inspection == "inspect_model_modes":
        count = list(run.modes.values()).count("eval")
        return f"{count or 'None'} of {len(run.modes)} modules trained in eval mode."
    return f"The script suppressed {len(run.errors) or 'no'} errors."
