"""Run by test_libraries.py, since SciPy reads SCIPY_ARRAY_API only as it is imported."""

import sys

import numpy as np
import sklearn
from scipy import fft, special, stats
from sklearn import decomposition, linear_model, pipeline, preprocessing

import tensact as ta


def results(x, y, labels):
    models = {
        "standard": preprocessing.StandardScaler(),
        "min-max": preprocessing.MinMaxScaler(),
        "max-abs": preprocessing.MaxAbsScaler(),
        "normalizer": preprocessing.Normalizer(),
        "pca": decomposition.PCA(3, svd_solver="full"),
        "pca by covariance": decomposition.PCA(3, svd_solver="covariance_eigh"),
        "default pca": decomposition.PCA(2),
    }
    found = {name: model.fit(x).transform(x) for name, model in models.items()}
    ridge = linear_model.Ridge(solver="svd").fit(x, y)
    logistic = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression()
    ).fit(x, labels)
    return found | {
        "ridge": ridge.predict(x),
        "its coefficients": ridge.coef_,
        "classes": logistic.predict(x),
        "probabilities": logistic.predict_proba(x),
        "zscore": stats.zscore(x),
        "skew": stats.skew(x, axis=1),
        "kurtosis": stats.kurtosis(x),
        "describe": stats.describe(x).variance,
        "t-test": stats.ttest_ind(x[:30], x[30:]).pvalue,
        "pearson": stats.pearsonr(x[:, 0], y).statistic,
        "entropy": stats.entropy(abs(x)),
        "gmean": stats.gmean(abs(x)),
        "ranks": stats.rankdata(y),
        "gammaln": special.gammaln(abs(x)),
        "expit": special.expit(x),
        "erf": special.erf(x),
        "bessel": special.jv(2, x),
        "logsumexp": special.logsumexp(x, axis=1),
        "softmax": special.softmax(x, axis=0),
        "fft": fft.fft(x),
        "irfft2": fft.irfft2(fft.rfft2(x)),
        "dct": fft.dct(x),
        "shift": fft.fftshift(x),
    }


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 5)) * [1, 2, 3, 4, 5]
    data = x, x @ rng.normal(size=5) + rng.normal(size=60), np.argmax(x[:, :3], axis=1)
    due = results(*data)
    sklearn.set_config(array_api_dispatch=True)
    with ta.Runtime() as rt:
        for placement in sys.argv[1:]:
            s = rt.spawn("cpu", placement=placement).session()
            for name, result in results(*map(s.tensor, data)).items():
                assert isinstance(result, ta.Tensor), name
                assert result.session is s, name
                np.testing.assert_allclose(result.get(), due[name], 1e-5, 1e-7, err_msg=name)
            print(placement, len(due))
