// The token or API key that opens the dashboard: where it comes from, and where it is kept.

const KEY = "lorakeet.token";
const dialog = document.getElementById("sign-in");
let asking = null;

export const token = () => sessionStorage.getItem(KEY);

/** As UTF-8, without control characters. `fetch` would throw, which looks like an outage. */
export function forHeader(text) {
  return String.fromCharCode(...new TextEncoder().encode(text.replace(/\p{Cc}/gu, "")));
}

/** Pages remember chats, drafts and lists, and none of them may pass to the next viewer. */
export function startAfresh() {
  history.replaceState(null, "", "#/");
  location.reload();
}

export function signOut() {
  sessionStorage.removeItem(KEY);
  startAfresh();
}

export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  // To URLSearchParams a bare plus is a space.
  const given = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (given) sessionStorage.setItem(KEY, given);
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
