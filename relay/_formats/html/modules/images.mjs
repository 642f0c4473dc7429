// Draws a recorded image as a thumbnail that opens in a dialog.

/** @param {string} source */
const createImage = (source) => Object.assign(el("img"), { src: source, alt: "A recorded image" });

/** @param {string} source A `data:` URL. */
function openImageDialog(source) {
  const sizeButton = button("", "Actual size", () => {
    sizeButton.ariaPressed = String(dialog.classList.toggle("actual-size"));
  });
  sizeButton.ariaPressed = "false";
  const image = Object.assign(createImage(source), { onclick: () => sizeButton.click() });
  const toolbar = el("div", "toolbar", sizeButton, button("", "Close", () => dialog.close()));
  const dialog = el("dialog", "image-dialog", image, toolbar);
  dialog.ariaLabel = image.alt;
  dialog.onclose = () => dialog.remove();
  dialog.onclick = (event) => {
    if (event.target === dialog) dialog.close();
  };
  // The page's shortcuts must not act on the view behind the dialog.
  dialog.onkeydown = (event) => event.stopPropagation();
  document.body.append(dialog);
  dialog.showModal();
}

/** @param {string} source A `data:` URL. */
export function createThumbnail(source) {
  const thumbnail = button("thumbnail", "", () => openImageDialog(source));
  thumbnail.title = "Enlarge the image";
  thumbnail.append(createImage(source));
  return thumbnail;
}
