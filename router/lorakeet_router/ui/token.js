// The admin token: where it comes from, and where it is kept.

const KEY = "lorakeet.token";
const dialog = document.getElementById("sign-in");
let asking = null;

export const token = () => sessionStorage.getItem(KEY);

/** `fetch` throws on other characters, which would look like an outage. */
export const fitsInHeader = (text) => /^[ -~]+$/.test(text);

export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  // To URLSearchParams a bare plus is a space.
  const given = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (fitsInHeader(given)) sessionStorage.setItem(KEY, given);
  history.replaceState(null, "", "#/");
}

/** Whether the user gave one. Calls that are refused together share one question. */
export function askForToken() {
  asking ??= new Promise((resolve) => {
    const form = dialog.querySelector("form");
    document.getElementById("sign-in-refused").hidden = !token();
    sessionStorage.removeItem(KEY);
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem(KEY, form.elements.token.value.trim());
      form.reset();
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return asking;
}
