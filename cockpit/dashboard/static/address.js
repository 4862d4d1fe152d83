// The page's address, for any page behind the guard.

/** Change the address without loading a page. With `isNewPlace`, Back returns to the one before. */
export function setAddress(address, isNewPlace = false) {
  if (String(address) === location.href) return;
  try {
    history[isNewPlace ? "pushState" : "replaceState"](history.state, "", address);
  } catch {
    // A sandboxed frame may not change its address.
  }
}

/** The server has put the token into a cookie by now. Without it, the address is safe to show. */
export function dropToken() {
  const address = new URL(location.href);
  address.searchParams.delete("token");
  setAddress(address);
}
