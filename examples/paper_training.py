"""Train LeNet-5 as the 1998 paper did: stochastic diagonal Levenberg-Marquardt, batch size 1, 20 epochs."""

import argparse

import fastconv as fc


def main(path=None, distort=False, epochs=None):
    data = fc.load_data(path)
    model = fc.models.lenet5()
    history = model.fit(
        data.train.x,
        data.train.y,
        optimizer="sdlm",  # also selects the paper's batch size, epochs, schedule and loss
        epochs=epochs,
        augmentation=fc.models.DISTORTIONS if distort else False,
        verbose=True,
    )
    error = 1 - model.evaluate(data.test.x, data.test.y)["accuracy"]
    print(f"test error {error:.2%} after {history.train_seconds:.1f} s of training")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a data set; the default is the bundled digits")
    parser.add_argument("--distort", action="store_true", help="shift, scale, squeeze and shear the digits")
    parser.add_argument("--passes", dest="epochs", type=int, help="the number of epochs; the default is the paper's 20")
    main(**vars(parser.parse_args()))
