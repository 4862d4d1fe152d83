// The counterpart of patches.py. What a patch leaves alone stays the same object, and is not redrawn.

export function patched(old, patch) {
  if ("set" in patch) return patch.set;
  if ("keep" in patch) return old.slice(0, patch.keep).concat(patch.append);
  const copy = Array.isArray(old) ? [...old] : { ...old };
  for (const [key, change] of Object.entries(patch.items ?? patch.members))
    copy[key] = patched(old[key], change);
  for (const key of patch.drop ?? []) delete copy[key];
  return copy;
}
