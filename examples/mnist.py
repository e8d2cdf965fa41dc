"""Train LeNet-5 on the bundled digits, or on the data at a path: python examples/mnist.py [DATA]"""

import sys

import fastconv as fc

data = fc.load_data(sys.argv[1] if len(sys.argv) > 1 else None)
model = fc.models.lenet5()
model.summary()

history = model.fit(data.train.x, data.train.y, verbose=True)

accuracy = model.evaluate(data.test.x, data.test.y)["accuracy"]
print(f"test accuracy {accuracy:.2%} after {history.train_seconds:.1f} s of training")
print("first test digits:", model.predict(data.test.x[:10]), "labels:", data.test.y[:10])
